/* As libcuda.so.1, this passes for a driver of CUDA 11.4. */
int driver_version(int *version) __asm__("cuDriverGetVersion");

int driver_version(int *version) {
    *version = 11040;
    return 0;
}
