# The MLX back end. ON puts it into every program. ON and BESIDE both offer a second set of programs
# with it, in mlx/, so that Linux can test it without compiling the C sources again.
set(QWARM_MLX OFF CACHE STRING "The MLX back end: OFF, ON or BESIDE")

if(NOT QWARM_MLX STREQUAL ON)
  target_sources(qwarm_core PRIVATE src/backend/mlx/absent.c)
endif()
if(NOT QWARM_MLX)
  return()
endif()

enable_language(CXX)
include(cmake/mlx_version.cmake)
find_package(MLX ${QWARM_MLX_VERSION} EXACT CONFIG REQUIRED)

file(GLOB mlx_sources CONFIGURE_DEPENDS src/backend/mlx/*.cpp)
add_library(qwarm_mlx OBJECT ${mlx_sources})
# The directory's options are the C compiler's. MLX's headers take most of the time to compile, so
# the files are compiled as one.
set_target_properties(qwarm_mlx PROPERTIES COMPILE_OPTIONS "" UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
  CXX_STANDARD 20)
target_compile_options(qwarm_mlx PRIVATE -O2 -g1 -Wall -Wshadow -Wconversion
  $<$<BOOL:${QWARM_WERROR}>:-Werror>)
target_include_directories(qwarm_mlx PRIVATE src)
target_link_libraries(qwarm_mlx PUBLIC mlx)

if(QWARM_MLX STREQUAL ON)
  target_sources(qwarm_core PRIVATE $<TARGET_OBJECTS:qwarm_mlx>)
  target_link_libraries(qwarm_core PUBLIC mlx)
  if(APPLE)
    # MLX looks for its Metal kernels beside its library.
    install(DIRECTORY ${MLX_LIBRARY_DIRS}/ DESTINATION lib/qwarm)
    set(CMAKE_INSTALL_RPATH @loader_path/../lib/qwarm)
  endif()
endif()

# The target mlx_NAME builds mlx/NAME, and mlx_programs builds them all. The linker takes objects
# before an archive's members, so absent.c stays out.
add_custom_target(mlx_programs)
function(mlx_program name source)
  add_executable(mlx_${name} EXCLUDE_FROM_ALL ${source})
  add_dependencies(mlx_programs mlx_${name})
  target_link_libraries(mlx_${name} qwarm_mlx ${ARGN})
  set_target_properties(mlx_${name} PROPERTIES OUTPUT_NAME ${name}
    RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/mlx EXPORT_COMPILE_COMMANDS OFF)
endfunction()

mlx_program(qwarm src/cli/main.c qwarm_server)
if(QWARM_TESTS)
  mlx_program(test_backend tests/unit/backend/test_backend.c qwarm_core test_runner)
  mlx_program(test_mlx tests/unit/backend/test_mlx.c qwarm_core test_runner)
  mlx_program(dump_guesses tests/reference/dump_guesses.c qwarm_server)
  mlx_program(bench_mlx bench/mlx.c bench_tool)
endif()
