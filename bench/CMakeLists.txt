add_library(bench_tool STATIC tool.c)
target_link_libraries(bench_tool PUBLIC qwarm_server)

foreach(name logits masks speed)
  add_executable(bench_${name} ${name}.c)
  target_link_libraries(bench_${name} bench_tool)
endforeach()

foreach(name kv_loss store)
  add_executable(bench_${name} ${name}.c)
  target_link_libraries(bench_${name} qwarm_server)
endforeach()
