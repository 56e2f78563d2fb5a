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

# Assertions stay on: they catch our own bugs and sit outside the inner loops. Contraction stays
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
set(core_base buffer.c clock.c error.c file.c fs.c log.c machine.c memory.c pool.c units.c)
list(TRANSFORM core_base PREPEND ${PROJECT_SOURCE_DIR}/src/base/)
file(GLOB core_sources CONFIGURE_DEPENDS src/model/*.c src/backend/*.c)
add_library(qwarm_core STATIC ${core_base} ${core_sources})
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
set(modules libmicrohttpd json-c libpcre2-8>=10.40 libutf8proc libcrypto libxxhash libzstd libpng
  libjpeg libwebp libwebpdemux)
if(APPLE)
  # These are part of macOS. Homebrew's pkg-config files for them can name an SDK that is missing.
  set(system_libraries curl edit z)
else()
  list(APPEND modules libcurl>=7.85 libedit zlib)
endif()
pkg_check_modules(LIBRARIES REQUIRED IMPORTED_TARGET ${modules})
# giflib has no file for pkg-config.
find_package(GIF 5.1 REQUIRED)

file(GLOB_RECURSE server_sources CONFIGURE_DEPENDS src/*.c)
list(FILTER server_sources EXCLUDE REGEX "/src/(model|backend)/[a-z0-9_/]+\\.c$|/src/cli/main\\.c$")
list(REMOVE_ITEM server_sources ${core_base})
add_library(qwarm_server STATIC ${server_sources})
include(cmake/embed.cmake)
set(dashboard index.html style.css main.js dom.js server.js overview.js chart.js requests.js
  controls.js chat.js markdown.js)
list(TRANSFORM dashboard PREPEND ${PROJECT_SOURCE_DIR}/src/api/admin/dashboard/)
embed(qwarm_server ${dashboard})
target_link_libraries(qwarm_server PUBLIC qwarm_core PkgConfig::LIBRARIES GIF::GIF
  ${system_libraries})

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
