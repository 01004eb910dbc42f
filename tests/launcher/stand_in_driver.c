/* Enough of libcuda.so.1 to be counted. STAND_IN_GPUS is a number of GPUs, "broken" or "crash". */
#include <stdlib.h>
#include <string.h>

static int count = -1;

int cuInit(unsigned flags) {
    const char *gpus = getenv("STAND_IN_GPUS");
    if (!strcmp(gpus, "crash")) abort();
    if (flags || !strcmp(gpus, "broken")) return 803;
    count = atoi(gpus);
    return count ? 0 : 100;
}

int cuDriverGetVersion(int *version) {
    *version = 12040;
    return 0;
}

int cuDeviceGetCount(int *out) {
    *out = count;
    return count > 0 ? 0 : 3;
}

/* A device's handle is not its number. */
int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal + 100;
    return ordinal < count ? 0 : 101;
}

int cuDeviceGetUuid_v2(char *uuid, int device) {
    memset(uuid, device - 100, 16);
    return device >= 100 ? 0 : 101;
}
