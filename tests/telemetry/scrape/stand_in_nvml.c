/* Stands in for NVIDIA's library, so that its real Python bindings can be run with no GPU.
   It is a GB10 with a stuck clock, under a driver that has only the older name for the throttle reasons. */
#include <string.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7 };
typedef void *Gpu;
typedef struct { unsigned pid; unsigned long long memory_bytes; unsigned instances[2]; } Process;

int nvmlInitWithFlags(unsigned flags) { return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 1; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu *gpu) { static int only; *gpu = &only; return OK; }
int nvmlDeviceGetName(Gpu gpu, char *name, unsigned size) { strncpy(name, "NVIDIA GB10", size); return OK; }
int nvmlDeviceGetClockInfo(Gpu gpu, int kind, unsigned *mhz) { *mhz = 799; return kind == 1 ? OK : NOT_SUPPORTED; }
int nvmlDeviceGetPowerUsage(Gpu gpu, unsigned *mw) { *mw = 19500; return OK; }
int nvmlDeviceGetTemperature(Gpu gpu, int sensor, unsigned *celsius) { *celsius = 44; return OK; }
int nvmlDeviceGetUtilizationRates(Gpu gpu, unsigned *percent) { percent[0] = 96; percent[1] = 0; return OK; }
#ifdef OWN_MEMORY /* what an idle H100 gives, by each version of the call */
const unsigned long long TOTAL = 81559ull << 20, RESERVED = 480ull << 20;
int nvmlDeviceGetMemoryInfo(Gpu gpu, unsigned long long *bytes) {
    bytes[0] = TOTAL; bytes[1] = TOTAL - RESERVED; bytes[2] = RESERVED;
    return OK;
}
int nvmlDeviceGetMemoryInfo_v2(Gpu gpu, unsigned long long *bytes) {
    bytes[1] = TOTAL; bytes[2] = RESERVED; bytes[3] = TOTAL - RESERVED; bytes[4] = 0;
    return OK;
}
#else
int nvmlDeviceGetMemoryInfo_v2(Gpu gpu, void *memory) { return NOT_SUPPORTED; }
#endif
int nvmlDeviceGetCurrentClocksThrottleReasons(Gpu gpu, unsigned long long *reasons) { *reasons = 0; return OK; }

int nvmlDeviceGetComputeRunningProcesses_v3(Gpu gpu, unsigned *count, Process *processes) {
    int has_room = *count >= 1;
    *count = 1;
    if (!has_room) return INSUFFICIENT_SIZE;
    processes[0] = (Process){.pid = getpid(), .memory_bytes = -1};
    return OK;
}
