add_executable(bench_speed speed.c)
target_link_libraries(bench_speed qwarm_core)
