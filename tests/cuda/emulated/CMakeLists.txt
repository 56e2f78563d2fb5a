# The CUDA back end as plain C++ on an emulated GPU, with the code for compute capability 9.0 or 8.6.
# The target sm90_NAME builds sm90/NAME. The linker takes objects before an archive's members, so
# these stand in for whichever version of the back end the core has.
set(kernels ${cuda_sources})
list(FILTER kernels INCLUDE REGEX "\\.cu$")
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX
  COMPILE_OPTIONS "-xc++;-includelanguage.h;-w;-fpermissive;-fsanitize=alignment,bounds")

function(emulated_program arch name source)
  add_executable(sm${arch}_${name} EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/${source})
  target_link_libraries(sm${arch}_${name} sm${arch} ${ARGN})
  set_target_properties(sm${arch}_${name} PROPERTIES OUTPUT_NAME ${name}
    RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/sm${arch} EXPORT_COMPILE_COMMANDS OFF)
endfunction()

foreach(arch 90 86)
  add_library(sm${arch} OBJECT EXCLUDE_FROM_ALL ${cuda_sources} runtime.cpp simt.cpp tensor_cores.cpp)
  set_target_properties(sm${arch} PROPERTIES COMPILE_OPTIONS "" CXX_STANDARD 20
    EXPORT_COMPILE_COMMANDS OFF)
  target_compile_options(sm${arch} PRIVATE -O2 -g1 -Wall -Wno-psabi -fno-exceptions
    -fno-strict-aliasing -ffp-contract=off -fno-math-errno -fsanitize-undefined-trap-on-error
    $<$<STREQUAL:${CMAKE_SYSTEM_PROCESSOR},x86_64>:-march=x86-64-v3>
    $<$<BOOL:${QWARM_WERROR}>:-Werror>)
  target_compile_definitions(sm${arch} PRIVATE EMULATED_ARCH=${arch})
  target_include_directories(sm${arch} PRIVATE . ${PROJECT_SOURCE_DIR}/src)
  emulated_program(${arch} qwarm src/cli/main.c qwarm_server)
  emulated_program(${arch} dump_guesses tests/reference/dump_guesses.c qwarm_server)
  emulated_program(${arch} test_backend tests/unit/backend/test_backend.c qwarm_core test_runner)
  emulated_program(${arch} test_cuda tests/unit/backend/test_cuda.c qwarm_core test_runner)
endforeach()
