# The CPU back end. Each instruction set has a file with its own flags.
include(CheckCCompilerFlag)

foreach(name attention cpu delta_net experts feed_forward ffn_worker indexer kernels kv mtp
    ngram_layer pass project run seq spread_entries streams tower tower_matrix tower_pass)
  target_sources(qwarm_core PRIVATE src/backend/cpu/${name}.c)
endforeach()

# Instrumented kernels are several times slower, and a server hands them mostly mapped pages, which
# no sanitizer guards. So only the programs that link checked_kernels have them instrumented.
add_library(plain_kernels OBJECT)
set_target_properties(plain_kernels PROPERTIES COMPILE_OPTIONS "${COMMON_OPTIONS};-O3")
target_include_directories(plain_kernels PRIVATE src)
target_sources(qwarm_core PRIVATE $<TARGET_OBJECTS:plain_kernels>)
if(QWARM_SANITIZE)
  add_library(checked_kernels OBJECT EXCLUDE_FROM_ALL)
  target_include_directories(checked_kernels PRIVATE src)
  # Tracking the scope of every inlined vector takes minutes to compile, and checking every
  # unrolled pointer or optimising further doubles what is left. Accesses are still checked for bounds.
  target_compile_options(checked_kernels PRIVATE -O1
    -fno-sanitize-address-use-after-scope -fno-sanitize=null,alignment,pointer-overflow,object-size)
else()
  add_library(checked_kernels INTERFACE)
endif()

function(instruction_set name)
  set(file src/backend/cpu/${name}.c)
  target_sources(plain_kernels PRIVATE ${file})
  set_property(SOURCE ${file} PROPERTY COMPILE_OPTIONS -g1 ${ARGN})
  # avx512bw is made of headers that avx2 and avx512 have too.
  if(QWARM_SANITIZE AND NOT name STREQUAL avx512bw)
    target_sources(checked_kernels PRIVATE ${file})
  endif()
endfunction()

instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX512_FLAGS -mavx512f -mavx512bw -mfma -mf16c)
  instruction_set(avx2 -mavx2 -mfma -mf16c)
  instruction_set(avx512bw ${AVX512_FLAGS})
  instruction_set(avx512 ${AVX512_FLAGS} -mavx512vnni)
  instruction_set(avx512_bf16 ${AVX512_FLAGS} -mavx512bf16)
  check_c_compiler_flag(-mamx-int8 COMPILER_HAS_AMX)
  if(COMPILER_HAS_AMX AND CMAKE_SYSTEM_NAME STREQUAL Linux)
    instruction_set(amx ${AVX512_FLAGS} -mamx-tile -mamx-int8)
    set_property(SOURCE src/backend/cpu/kernels.c PROPERTY COMPILE_DEFINITIONS QW_HAS_AMX)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  if(CMAKE_C_COMPILER_ID STREQUAL GNU)
    # Scheduling before registers are allocated hoists so many loads that the sums spill.
    set(NEON_FLAGS -fno-schedule-insns)
  endif()
  instruction_set(neon ${NEON_FLAGS})
  instruction_set(neon_dotprod ${NEON_FLAGS} -march=armv8.2-a+dotprod)
  check_c_compiler_flag(-march=armv8.2-a+dotprod+i8mm COMPILER_HAS_I8MM)
  if(COMPILER_HAS_I8MM)
    instruction_set(neon_i8mm ${NEON_FLAGS} -march=armv8.2-a+dotprod+i8mm)
    set_property(SOURCE src/backend/cpu/kernels.c PROPERTY COMPILE_DEFINITIONS QW_HAS_I8MM)
  endif()
endif()
