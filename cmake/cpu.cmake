# The CPU back end. Each instruction set has a file with its own flags.
target_sources(qwarm_core PRIVATE
  src/backend/cpu/attention.c src/backend/cpu/cpu.c src/backend/cpu/delta_net.c
  src/backend/cpu/experts.c src/backend/cpu/kernels.c src/backend/cpu/kv.c
  src/backend/cpu/portable.c src/backend/cpu/project.c)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(qwarm_core PRIVATE src/backend/cpu/avx2.c src/backend/cpu/avx512.c)
  set_source_files_properties(src/backend/cpu/avx2.c PROPERTIES
    COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set_source_files_properties(src/backend/cpu/avx512.c PROPERTIES
    COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mavx512vnni;-mfma;-mf16c")
endif()
if(QWARM_SANITIZE)
  # Tracking the scope of every inlined vector keeps it out of registers, and takes minutes to compile.
  set_property(SOURCE src/backend/cpu/avx2.c src/backend/cpu/avx512.c src/backend/cpu/portable.c
    APPEND PROPERTY COMPILE_OPTIONS -g1 -fno-sanitize-address-use-after-scope)
endif()
