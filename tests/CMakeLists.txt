pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

add_library(test_support STATIC support/hash_backend.c support/memory_fs.c support/rig.c)
target_include_directories(test_support PUBLIC .)
target_link_libraries(test_support PUBLIC qwarm_server PkgConfig::CMOCKA)

function(unit_test name library)
  add_executable(test_${name} unit/test_${name}.c)
  target_include_directories(test_${name} PRIVATE .)
  target_link_libraries(test_${name} ${library} PkgConfig::CMOCKA)
  add_test(NAME ${name} COMMAND test_${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600)
endfunction()

# These two link only the core.
unit_test(kernels qwarm_core)
unit_test(backend qwarm_core)
foreach(name eviction faults memory model parser resume sampler schedule text)
  unit_test(${name} test_support)
endforeach()

# The AVX-512 kernels once more, through SIMDe, so that every machine tests them.
find_path(SIMDE_INCLUDE simde/x86/avx512.h)
if(SIMDE_INCLUDE)
  add_library(emulated_avx512 STATIC ../src/backend/cpu/avx512.c)
  target_include_directories(emulated_avx512 SYSTEM PRIVATE support/emulated ${SIMDE_INCLUDE})
  target_include_directories(emulated_avx512 PRIVATE ../src)
  target_compile_definitions(emulated_avx512 PRIVATE qw_kernels_avx512=qw_kernels_emulated_avx512)
  target_compile_options(emulated_avx512 PRIVATE -O0 -g0 -fno-sanitize=all -w -Wno-psabi)
  set_target_properties(emulated_avx512 PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  target_link_libraries(test_kernels emulated_avx512)
  target_compile_definitions(test_kernels PRIVATE QW_EMULATED_AVX512)
endif()
