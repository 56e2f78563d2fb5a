add_executable(bench_speed speed.c)
target_link_libraries(bench_speed qwarm_core)

add_executable(bench_store store.c)
target_link_libraries(bench_store qwarm_server)

add_executable(bench_kv_loss kv_loss.c)
target_link_libraries(bench_kv_loss qwarm_server)
