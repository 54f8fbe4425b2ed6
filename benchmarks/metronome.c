/* metronome: an OpenAI-compatible streaming server whose timing is known.
 *
 * It is the yardstick for load generators: every reply starts TTFT ms after the
 * request is read and carries TOKENS one-token events ITL ms apart. What it really
 * did goes to a CSV, so a generator's error is its figure minus the CSV's.
 * Linux only, loopback only; it exits after SECONDS, or on SIGINT or SIGTERM.
 *
 *   cc -O2 -o metronome metronome.c
 *   ./metronome PORT TTFT_MS ITL_MS TOKENS SECONDS TRUTH.csv [STALL_AT_S STALL_S]
 *
 * With a stall, nothing is written for STALL_S seconds from STALL_AT_S after the
 * first request, which exposes coordinated omission.
 *
 * Two variables make it less obliging. With METRONOME_STOPS, a reply has between a
 * third of TOKENS and all of them, and its finish comes ITL ms after its last token.
 * With METRONOME_NAGLE, it leaves Nagle's algorithm on. With METRONOME_TOOLS, a
 * reply is one tool call, whose arguments come a token at a time.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/timerfd.h>
#include <time.h>
#include <unistd.h>

enum { MAX_FDS = 65536, MAX_REQUEST = 8 << 20 };

typedef struct {
    char *in;
    size_t used, size;
    int streaming, sent, tokens;
    char id[80];
    unsigned generation; /* tells a live timer from one left by a closed connection */
    double received, arrived, first, last, longest_gap; /* received is by the kernel's stamp */
} Conn;

typedef struct { double due; int fd; unsigned generation; } Timer;

static Conn conns[MAX_FDS];
static Timer heap[4 * MAX_FDS];
static int timers, tokens, stops, calls;
static double ttft, itl, stall_at = -1, stall_for, epoch = -1;
static FILE *truth;
static volatile sig_atomic_t stopping;

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}

static void push(Timer t) {
    int i = timers++;
    for (; i && heap[(i - 1) / 2].due > t.due; i = (i - 1) / 2) heap[i] = heap[(i - 1) / 2];
    heap[i] = t;
}

static Timer pop(void) {
    Timer top = heap[0], last = heap[--timers];
    int i = 0;
    for (int c; (c = 2 * i + 1) < timers; i = c) {
        if (c + 1 < timers && heap[c + 1].due < heap[c].due) c++;
        if (last.due <= heap[c].due) break;
        heap[i] = heap[c];
    }
    heap[i] = last;
    return top;
}

static void drop(int fd) {
    free(conns[fd].in);
    conns[fd] = (Conn){.generation = conns[fd].generation + 1};
    close(fd);
}

static int put(int fd, const char *data, int n) {
    if (send(fd, data, n, MSG_NOSIGNAL) == n) return 1;
    drop(fd);
    return 0;
}

#define HEAD "data: {\"id\":\"chatcmpl-0123456789abcdef\",\"object\":\"chat.completion.chunk\"," \
             "\"created\":1700000000,\"model\":\"metronome\",\"choices\":["
#define DELTA(d, why) HEAD "{\"index\":0,\"delta\":" d ",\"logprobs\":null,\"finish_reason\":" why "}]}\n\n"

#define CALL(id, name, piece) \
    "{\"tool_calls\":[{" id "\"index\":0,\"function\":{" name "\"arguments\":\"" piece "\"}}]}"

static int chunk(char *out, const char *event) {
    return sprintf(out, "%zx\r\n%s\r\n", strlen(event), event);
}

static void tick(Timer t) {
    Conn *c = &conns[t.fd];
    if (c->generation != t.generation) return;
    double stall_end = epoch + stall_at + stall_for;
    if (stall_at >= 0 && t.due >= epoch + stall_at && t.due < stall_end) {
        push((Timer){stall_end, t.fd, t.generation});
        return;
    }
    char out[2048], token[512], usage[512];
    int n = 0, last = ++c->sent == c->tokens + stops, has_token = c->sent <= c->tokens;
    if (c->sent == 1) n += chunk(out, DELTA("{\"role\":\"assistant\",\"content\":\"\"}", "null"));
    /* Words of one length, at random, so that a reply does not look like a model stuck in a loop. */
    static const char words[] = "able also area back best book call city come data door down each even face fact "
                                "find form game give good hand head help home idea keep kind know land life line ";
    sprintf(token, last ? DELTA("{\"content\":\" %.4s\"}", "\"length\"") : DELTA("{\"content\":\" %.4s\"}", "null"),
            words + 5 * (random() % 32));
    if (calls)
        sprintf(token, c->sent == 1 ? DELTA(CALL("\"id\":\"call_1\",", "\"name\":\"note\",", "{\\\"text\\\":\\\"%.4s"), "null")
                       : last       ? DELTA(CALL("", "", " %.4s\\\"}"), "\"tool_calls\"")
                                    : DELTA(CALL("", "", " %.4s"), "null"),
                words + 5 * (random() % 32));
    n += chunk(out + n, has_token ? token : DELTA("{}", "\"stop\""));
    if (last) {
        sprintf(usage, HEAD "],\"usage\":{\"prompt_tokens\":32,\"completion_tokens\":%d,"
                       "\"total_tokens\":%d}}\n\n", c->tokens, c->tokens + 32);
        n += chunk(out + n, usage);
        n += chunk(out + n, "data: [DONE]\n\n");
        n += sprintf(out + n, "0\r\n\r\n");
    }
    double at = now();
    if (c->sent == 1) c->first = c->last = at, c->longest_gap = 0;
    if (has_token && at - c->last > c->longest_gap) c->longest_gap = at - c->last;
    if (has_token) c->last = at;
    if (!put(t.fd, out, n)) return;
    if (!last) {
        push((Timer){t.due + itl, t.fd, t.generation});
        return;
    }
    fprintf(truth, "%.6f,%.3f,%.3f,%.3f,%.4f,%.3f,%d,%s\n", c->arrived - epoch,
            (c->first - c->arrived) * 1e3, (at - c->arrived) * 1e3, (c->arrived - c->received) * 1e3,
            (c->last - c->first) * 1e3 / (c->tokens > 1 ? c->tokens - 1 : 1), c->longest_gap * 1e3,
            c->tokens, c->id);
    c->streaming = 0;
}

static void answer(int fd) {
    Conn *c = &conns[fd];
    if (strncmp(c->in, "POST /v1/chat/completions", 25)) {
        const char *body = "{\"object\":\"list\",\"data\":[{\"id\":\"metronome\",\"object\":\"model\"}]}";
        char out[512];
        int missing = strncmp(c->in, "GET /v1/models", 14) && strncmp(c->in, "GET /health", 11);
        put(fd, out, sprintf(out, "HTTP/1.1 %s\r\nContent-Type: application/json\r\n"
                             "Content-Length: %zu\r\n\r\n%s",
                             missing ? "404 Not Found" : "200 OK", strlen(body), body));
        return;
    }
    static const char head[] = "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n"
                               "Transfer-Encoding: chunked\r\n\r\n";
    c->arrived = now();
    if (epoch < 0) epoch = c->arrived, puts("first request"), fflush(stdout);
    c->streaming = 1;
    c->sent = c->id[0] = 0;
    c->tokens = stops ? tokens - rand() % (2 * tokens / 3) : tokens;
    char *id = strcasestr(c->in, "x-request-id: ");
    if (id) sscanf(id + 14, "%79[^\r,]", c->id);
    if (put(fd, head, sizeof head - 1)) push((Timer){c->arrived + ttft, fd, c->generation});
}

static void readable(int fd) {
    Conn *c = &conns[fd];
    if (c->size - c->used < 4097) c->in = realloc(c->in, c->size = 2 * c->size + 8192);
    char stamp[64];
    struct iovec room = {c->in + c->used, c->size - c->used - 1};
    struct msghdr message = {.msg_iov = &room, .msg_iovlen = 1, .msg_control = stamp, .msg_controllen = sizeof stamp};
    ssize_t n = recvmsg(fd, &message, 0);
    if (n < 0 && errno == EAGAIN) return;
    if (n <= 0 || c->streaming || c->size > MAX_REQUEST) return drop(fd);
    c->received = now();
    if (CMSG_FIRSTHDR(&message)) {
        struct timespec then, wall;
        memcpy(&then, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof then);
        clock_gettime(CLOCK_REALTIME, &wall);
        c->received -= wall.tv_sec - then.tv_sec + (wall.tv_nsec - then.tv_nsec) / 1e9;
    }
    c->in[c->used += n] = 0;
    char *body = strstr(c->in, "\r\n\r\n"), *length = strcasestr(c->in, "content-length:");
    if (!body) return;
    size_t need = body + 4 - c->in + (length && length < body ? atol(length + 15) : 0);
    if (c->used < need) return;
    c->used = 0;
    answer(fd);
}

static void watch(int poller, int fd) {
    epoll_ctl(poller, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.fd = fd}});
}

static void stop(int signal) { stopping = signal; }

int main(int argc, char **argv) {
    if (argc != 7 && argc != 9)
        return fputs("usage: metronome PORT TTFT_MS ITL_MS TOKENS SECONDS TRUTH.csv "
                     "[STALL_AT_S STALL_S]\n", stderr), 2;
    ttft = atof(argv[2]) / 1e3, itl = atof(argv[3]) / 1e3, tokens = atoi(argv[4]);
    stops = getenv("METRONOME_STOPS") != NULL;
    calls = getenv("METRONOME_TOOLS") != NULL;
    double end = now() + atof(argv[5]);
    if (argc == 9) stall_at = atof(argv[7]), stall_for = atof(argv[8]);
    if (!(truth = fopen(argv[6], "w"))) return perror(argv[6]), 1;
    fputs("arrived_s,ttft_ms,latency_ms,unread_ms,tpot_ms,max_gap_ms,tokens,request_id\n", truth);
    signal(SIGINT, stop), signal(SIGTERM, stop);

    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max < MAX_FDS ? files.rlim_max : MAX_FDS;
    setrlimit(RLIMIT_NOFILE, &files);

    int on = 1, listener = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    struct sockaddr_in address = {AF_INET, htons(atoi(argv[1])), {htonl(INADDR_LOOPBACK)}, {0}};
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    setsockopt(listener, SOL_SOCKET, SO_TIMESTAMPNS, &on, sizeof on);
    if (!getenv("METRONOME_NAGLE")) setsockopt(listener, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    if (bind(listener, (void *)&address, sizeof address) || listen(listener, 65535))
        return perror("listen"), 1;
    int poller = epoll_create1(0), alarm = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK);
    watch(poller, listener), watch(poller, alarm);

    while (!stopping && now() < end) {
        double due = timers ? heap[0].due : end;
        struct itimerspec next = {{0, 0}, {(time_t)due, (long)((due - (time_t)due) * 1e9)}};
        timerfd_settime(alarm, TFD_TIMER_ABSTIME, &next, NULL);
        struct epoll_event events[256];
        for (int i = epoll_wait(poller, events, 256, 200); i-- > 0;) {
            int fd = events[i].data.fd;
            if (fd == listener)
                while ((fd = accept4(listener, NULL, NULL, SOCK_NONBLOCK)) >= 0) watch(poller, fd);
            else if (fd != alarm)
                readable(fd);
        }
        for (int burst = 0; burst < 32 && timers && heap[0].due <= now(); burst++) tick(pop());
    }
    return fclose(truth);
}
