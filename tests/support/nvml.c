/* A stand-in for libnvidia-ml.so.1. Every value follows from the GPU's index and from `step`, in the control file
 * that nvml.py writes. With OLD defined, it lacks the calls that older drivers lack. */
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

typedef unsigned u32;
typedef unsigned long long u64;
enum { OK, UNINITIALIZED, INVALID, UNSUPPORTED, NOT_FOUND = 6, TOO_SMALL, NOT_LOADED = 9, TIMEOUT, HANG = -1, CRASH = -2 };
enum { CALLS, CALL_COUNT }; /* The builder defines CALLS as the list of names. */

static volatile struct {
    int64_t gpus, step, reasons, pids[2];
    struct { int64_t mig, xids, faults[CALL_COUNT], calls[CALL_COUNT]; } gpu[8];
    int64_t sm_clock; /* Of GPU 1, in MHz, unless it is 0. */
    int64_t opens, closes, open_delay; /* The delay is in microseconds. */
} *control;
static int is_writable, references;

typedef struct { int index; } Gpu;
static Gpu gpus[8];
#define STEP (control->step)
#define INDEX (gpu->index)
#define GIB (1ULL << 30)

static int fault(int index, int call) {
    if (is_writable) control->gpu[index].calls[call]++;
    int code = control->gpu[index].faults[call];
    while (code == HANG) pause();
    if (code == CRASH) {
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
        raise(SIGSEGV);
    }
    return code;
}
#define ENTER(index, call) do { int code = references ? fault(index, CALL_##call) : UNINITIALIZED; if (code) return code; } while (0)

int nvmlInitWithFlags(u32 flags) {
    const char *path = getenv("NVML_STAND_IN");
    int fd = path ? open(path, O_RDWR) : -1;
    is_writable = fd >= 0;
    if (fd < 0 && (!path || (fd = open(path, O_RDONLY)) < 0)) return NOT_LOADED;
    control = mmap(0, sizeof *control, PROT_READ | (is_writable ? PROT_WRITE : 0), MAP_SHARED, fd, 0);
    close(fd);
    usleep(control->open_delay);
    int code = fault(0, CALL_init);
    if (!code) references++;
    if (!code && is_writable) control->opens++;
    return code;
}
int nvmlShutdown(void) {
    references--;
    if (is_writable) control->closes++;
    return OK;
}
const char *nvmlErrorString(int code) { return "stand-in error"; }
int nvmlDeviceGetCount_v2(u32 *count) { *count = control->gpus; return OK; }
int nvmlDeviceGetHandleByIndex_v2(u32 index, Gpu **gpu) {
    ENTER(index, handle);
    gpus[index].index = index;
    *gpu = &gpus[index];
    return OK;
}
int nvmlDeviceGetUUID(Gpu *gpu, char *text, u32 size) {
    snprintf(text, size, "GPU-00000000-0000-0000-0000-%012d", INDEX);
    return OK;
}
typedef struct { char legacy[16]; u32 numbers[5]; char id[32]; } Pci;
int nvmlDeviceGetPciInfo_v3(Gpu *gpu, Pci *pci) { sprintf(pci->id, "00000000:%02X:00.0", 0x3a + INDEX); return OK; }
int nvmlDeviceGetMigMode(Gpu *gpu, u32 *now, u32 *next) { *now = *next = control->gpu[INDEX].mig; return OK; }
int nvmlDeviceGetCudaComputeCapability(Gpu *gpu, int *major, int *minor) { *major = 9; *minor = 0; return OK; }
int nvmlDeviceGetSamples(Gpu *gpu, int kind, u64 since, int *type, u32 *count, u64 (*samples)[2]) {
    *type = 1;
    *count = 3;
    for (int i = 0; samples && i < 3; i++) samples[i][0] = 1000000 + 250100 * i;
    return OK;
}
int nvmlDeviceGetUtilizationRates(Gpu *gpu, u32 *rates) {
    ENTER(INDEX, utilization);
    if (control->gpu[INDEX].mig) return UNSUPPORTED;
    rates[0] = 40 + 10 * STEP + INDEX;
    rates[1] = 20 + STEP;
    return OK;
}
int nvmlDeviceGetMemoryInfo(Gpu *gpu, u64 *memory) {
    ENTER(INDEX, memory);
    memory[0] = 80 * GIB;
    memory[2] = (2 + STEP + INDEX) * GIB; /* With the reserved GiB. */
    return OK;
}
int nvmlDeviceGetPowerUsage(Gpu *gpu, u32 *milliwatts) { ENTER(INDEX, power); *milliwatts = 250000; return OK; }
int nvmlDeviceGetTotalEnergyConsumption(Gpu *gpu, u64 *millijoules) {
    ENTER(INDEX, energy);
    *millijoules = 5000000000 + 60500 * STEP;
    return OK;
}
int nvmlDeviceGetClockInfo(Gpu *gpu, int clock, u32 *megahertz) {
    ENTER(INDEX, clock);
    *megahertz = (clock == 1 ? 1400 : clock == 2 ? 2600 : 0) + STEP;
    if (clock == 1 && INDEX == 1 && control->sm_clock) *megahertz = control->sm_clock;
    return OK;
}
int nvmlDeviceGetMaxClockInfo(Gpu *gpu, int clock, u32 *megahertz) { ENTER(INDEX, clock); *megahertz = clock == 1 ? 1410 : 0; return OK; }
int nvmlDeviceGetTemperature(Gpu *gpu, int sensor, u32 *value) { ENTER(INDEX, temperature); *value = 60 + STEP; return OK; }
int nvmlDeviceGetCurrentClocksThrottleReasons(Gpu *gpu, u64 *bits) { ENTER(INDEX, reasons); *bits = control->reasons; return OK; }

typedef struct { u32 pid; u64 memory; u32 instances[2]; } Process;
int nvmlDeviceGetComputeRunningProcesses_v3(Gpu *gpu, u32 *count, Process *processes) {
    ENTER(INDEX, processes);
    u32 room = *count;
    *count = INDEX == 1 && control->pids[0] ? 2 : 0;
    if (room < *count) return TOO_SMALL;
    for (u32 i = 0; i < *count; i++) processes[i] = (Process){control->pids[i], (i + 1) * GIB + STEP};
    return OK;
}
typedef struct { u32 pid; u64 time; u32 sm, others[3]; } Use;
int nvmlDeviceGetProcessUtilization(Gpu *gpu, Use *uses, u32 *count, u64 since) {
    if (since > STEP) return NOT_FOUND;
    *count = 2;
    if (!uses) return TOO_SMALL;
    for (int i = 0; i < 2; i++) uses[i] = (Use){control->pids[i], STEP + 1, 30 + i + STEP};
    return OK;
}

typedef struct { Gpu *gpu; int64_t given; } Queue;
typedef struct { Gpu *gpu; u64 type, data; u32 instances[2]; } Event;
int nvmlEventSetCreate(Queue **queue) { *queue = calloc(1, sizeof **queue); return OK; }
int nvmlEventSetFree(Queue *queue) { free(queue); return OK; }
int nvmlDeviceRegisterEvents(Gpu *gpu, u64 types, Queue *queue) {
    *queue = (Queue){gpu, control->gpu[INDEX].xids};
    return types == 8 ? OK : UNSUPPORTED;
}
int nvmlEventSetWait_v2(Queue *queue, Event *event, u32 milliseconds) {
    if (milliseconds) return INVALID;
    if (queue->given == control->gpu[queue->gpu->index].xids) {
        ENTER(queue->gpu->index, events);
        return TIMEOUT;
    }
    queue->given++;
    *event = (Event){queue->gpu, 8, 79};
    return OK;
}

#ifndef OLD
int nvmlDeviceGetMemoryInfo_v2(Gpu *gpu, u64 *memory) {
    ENTER(INDEX, memory);
    memory[1] = 80 * GIB;
    memory[4] = (1 + STEP + INDEX) * GIB;
    return OK;
}
int nvmlDeviceGetTemperatureV(Gpu *gpu, u32 *query) { return nvmlDeviceGetTemperature(gpu, query[1], &query[2]); }
int nvmlDeviceGetCurrentClocksEventReasons(Gpu *gpu, u64 *bits) { return nvmlDeviceGetCurrentClocksThrottleReasons(gpu, bits); }

typedef struct { u32 id, scope; int64_t time, latency; u32 type, status; union { u32 small; u64 large; }; } Field;
int nvmlDeviceGetFieldValues(Gpu *gpu, int count, Field *fields) {
    ENTER(INDEX, fields);
    for (Field *field = fields; field < fields + count; field++) {
        field->type = 3;
        field->status = OK;
        field->large = -1ULL; /* What a narrow value leaves of the union is not zero. */
        switch (field->id) {
        case 186: field->type = 1; field->small = 300500 + 1000 * STEP; break;
        case 197: field->type = 1; field->small = 3 * GIB * (STEP + 1); break;
        case 198: field->large = 8 * GIB + STEP; break;
        case 138: case 139:
            field->status = fault(INDEX, CALL_nvlink);
            field->large = (field->scope == -1U ? 4 : 1) * (field->id + STEP);
            break;
        case 3: field->large = 7 + STEP; break;
        case 4: field->large = STEP; break;
        default: field->status = UNSUPPORTED;
        }
    }
    return OK;
}

typedef struct { int index; int64_t time; } Sample;
typedef struct { u32 version, count; Sample *first, *second; struct { u32 id, status; double value; char *names[3]; } metrics[]; } Query;
int nvmlGpmQueryDeviceSupport(Gpu *gpu, u32 *support) { support[1] = 1; return OK; }
int nvmlGpmSampleAlloc(Sample **sample) { *sample = calloc(1, sizeof **sample); return OK; }
int nvmlGpmSampleFree(Sample *sample) { free(sample); return OK; }
int nvmlGpmSampleGet(Gpu *gpu, Sample *sample) {
    ENTER(INDEX, gpm);
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *sample = (Sample){INDEX, now.tv_sec * 1000000000LL + now.tv_nsec};
    return OK;
}
int nvmlGpmMetricsGet(Query *query) {
    if (query->version != 1 || !query->first->time || query->second->time - query->first->time <= 100000000) return INVALID;
    for (u32 i = 0; i < query->count; i++) {
        query->metrics[i].status = query->metrics[i].id == 5 ? fault(query->first->index, CALL_tensor) : OK;
        query->metrics[i].value = 5 * query->metrics[i].id + STEP;
    }
    return OK;
}
#endif
