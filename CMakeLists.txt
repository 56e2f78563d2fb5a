cmake_minimum_required(VERSION 3.18)
project(qwarm VERSION 0.1.0 LANGUAGES C)

option(QWARM_TESTS "Build the tests and benchmarks" OFF)
option(QWARM_CORE_ONLY "Build only what needs nothing but libc" OFF)
option(QWARM_WERROR "Treat warnings as errors" OFF)
set(QWARM_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined or thread")

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR})

# Assertions stay on: they guard our own bugs and sit outside the inner loops. Contraction stays
# off, so that quantised weights are the same on every machine.
add_compile_options(-g -ffp-contract=off -fno-math-errno -fno-trapping-math
  -Wall -Wextra -Wshadow -Wconversion -Wdouble-promotion -Wformat=2 -Wvla -Wmissing-prototypes
  -Wno-unused-parameter -Wno-format-nonliteral -Wno-missing-field-initializers)
add_compile_definitions(_GNU_SOURCE _DARWIN_C_SOURCE QW_VERSION="${PROJECT_VERSION}")
if(QWARM_WERROR)
  add_compile_options(-Werror)
endif()
get_directory_property(COMMON_OPTIONS COMPILE_OPTIONS)
if(QWARM_SANITIZE)
  add_compile_options(-O2 -g1 -fsanitize=${QWARM_SANITIZE} -fno-sanitize-recover=all
    -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${QWARM_SANITIZE})
else()
  add_compile_options(-O3)
endif()

find_package(Threads REQUIRED)

# The core needs only libc and pthreads, so kernels can be tested and timed on a bare host.
add_library(qwarm_core STATIC
  src/base/buffer.c src/base/clock.c src/base/error.c src/base/file.c src/base/fs.c src/base/log.c
  src/base/machine.c src/base/memory.c src/base/pool.c src/base/units.c
  src/model/load.c src/model/matrix.c src/model/quantize.c src/model/random.c
  src/model/random_shapes.c src/model/shape.c src/model/untile.c src/model/weights.c
  src/backend/reference.c)
include(cmake/cpu.cmake)
target_include_directories(qwarm_core PUBLIC src)
target_link_libraries(qwarm_core PUBLIC Threads::Threads m)
include(cmake/cuda.cmake)
include(cmake/mlx.cmake)

if(QWARM_CORE_ONLY)
  if(QWARM_TESTS)
    enable_testing()
    add_subdirectory(tests)
  endif()
  return()
endif()

find_package(PkgConfig REQUIRED)
pkg_check_modules(LIBRARIES REQUIRED IMPORTED_TARGET
  libmicrohttpd json-c libpcre2-8>=10.40 libutf8proc libcrypto libxxhash libcurl>=7.85
  libedit)

add_library(qwarm_server STATIC
  src/base/hash.c src/base/json.c src/base/json_write.c src/base/summer.c src/base/utf8.c
  src/model/catalog.c src/model/config.c src/model/file_names.c src/model/gguf.c
  src/model/gguf_header.c src/model/gguf_shape.c src/model/gguf_types.c src/model/hub.c
  src/model/hub_blob.c src/model/hub_client.c src/model/reader.c src/model/repack.c
  src/model/safetensors.c src/model/safetensors_find.c
  src/text/bpe.c src/text/byte_level.c src/text/nfc.c src/text/tokenizer.c src/text/tokenizer_gguf.c
  src/text/tokenizer_json.c src/text/tokenizer_random.c src/text/vocab.c
  src/store/evict.c src/store/find.c src/store/folder.c src/store/format.c src/store/index.c
  src/store/key.c src/store/new_file.c src/store/notes.c src/store/peers.c src/store/read.c
  src/store/restore.c src/store/store.c src/store/upkeep.c src/store/write.c
  src/engine/budget.c src/engine/decode.c src/engine/drafter.c src/engine/engine.c src/engine/job.c
  src/engine/kv_codec.c src/engine/live.c src/engine/lookup.c src/engine/resume.c
  src/engine/sampler.c src/engine/save.c src/engine/schedule.c
  src/chat/chat.c src/chat/constraint.c src/chat/conversation.c src/chat/explain.c
  src/chat/grammar.c src/chat/json_matcher.c src/chat/keywords.c src/chat/loop.c src/chat/number.c
  src/chat/parser.c src/chat/prompt.c src/chat/prompt_tokens.c src/chat/prose.c
  src/chat/python_json.c src/chat/recall.c src/chat/render.c src/chat/reply.c
  src/chat/reply_matcher.c src/chat/report.c src/chat/sampling.c src/chat/schema.c
  src/chat/template.c src/chat/tidy.c src/chat/token_index.c src/chat/turn.c
  src/api/chat_completions.c src/api/completions.c src/api/control.c src/api/dashboard.c
  src/api/exchange.c src/api/failure.c src/api/fields.c src/api/guard.c src/api/http.c
  src/api/info.c src/api/listener.c src/api/messages.c src/api/metrics.c src/api/openai.c
  src/api/prometheus.c src/api/record.c src/api/responses.c src/api/responses_request.c
  src/api/routes.c src/api/status.c src/api/tokens.c
  src/cli/agents.c src/cli/bench.c src/cli/bench_replay.c src/cli/cache.c src/cli/chart.c
  src/cli/chat.c src/cli/client.c src/cli/commands.c src/cli/complete.c src/cli/flags.c
  src/cli/help.c src/cli/known_models.c src/cli/launch.c src/cli/memory_plan.c src/cli/model_files.c
  src/cli/models.c src/cli/namespace.c src/cli/nearest.c src/cli/options.c src/cli/probe.c
  src/cli/progress.c src/cli/pull.c src/cli/replay.c src/cli/results.c src/cli/runtime.c
  src/cli/serve.c src/cli/server.c src/cli/signals.c src/cli/terminal.c)
include(cmake/embed.cmake)
set(dashboard index.html style.css main.js view.js chart.js chat.js)
list(TRANSFORM dashboard PREPEND ${PROJECT_SOURCE_DIR}/src/api/dashboard/)
embed(qwarm_server ${dashboard})
target_link_libraries(qwarm_server PUBLIC qwarm_core PkgConfig::LIBRARIES)

include(CheckFunctionExists)
set(CMAKE_REQUIRED_LIBRARIES PkgConfig::LIBRARIES)
check_function_exists(XXH3_128bits_update_dispatch HAS_XXH_DISPATCH)
if(HAS_XXH_DISPATCH)
  target_compile_definitions(qwarm_server PRIVATE QW_XXH_DISPATCH)
endif()

add_executable(qwarm src/cli/main.c)
target_link_libraries(qwarm qwarm_server)
include(cmake/install.cmake)

if(QWARM_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
  include(cmake/readers.cmake)
endif()
