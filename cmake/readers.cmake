# Prints a model's tensors as they were loaded, for tests/e2e to compare with other readers.
add_executable(dump_tensors tests/reference/dump_tensors.c)
target_link_libraries(dump_tensors qwarm_server)

# Likewise for the MTP layer's logits.
add_executable(dump_guesses tests/reference/dump_guesses.c)
target_link_libraries(dump_guesses qwarm_server)

# Likewise for the pixels of images.
add_executable(dump_pixels tests/reference/dump_pixels.c)
target_link_libraries(dump_pixels qwarm_server)
