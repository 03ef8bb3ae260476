/* relay ROUND_TRIP_SECONDS BITS_PER_SECOND PID...: a slow network between the namespaces of those processes, for
 * kernels without netem. Each gets a device eth0, and is reached by the last byte of its IPv4 address, from 1. It has
 * a line of that rate in each direction, with a buffer that drops what does not fit. tests/support/internet.py drives
 * it.
 *
 * Each line on standard input is answered by one with the bytes that each host has sent; end-of-file ends it.
 *     pass FROM TO 0|1|2    packets from one host to another vanish, pass, or pass unless they open a connection
 *     count */
#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <math.h>
#include <poll.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"

enum { MOST_HOSTS = 64, MOST_PACKET_BYTES = 65536 };
enum { VANISHES, PASSES, PASSES_UNLESS_OPENING };

typedef struct packet {
    struct packet *next;
    double due;
    int to;
    size_t size;
    unsigned char bytes[];
} packet;

typedef struct {
    packet *first, *last;
    double busy_until;
} line;

static struct {
    int device;
    line up, down;
    int64_t sent_bytes;
    long rules[MOST_HOSTS];
} hosts[MOST_HOSTS];
static int host_count;
static double round_trip, bytes_per_second;

static int open_device(const char *pid) {
    const int space = open(path_format("/proc/%s/ns/net", pid).text, O_RDONLY);
    struct ifreq request = {.ifr_name = "eth0", .ifr_flags = IFF_TUN | IFF_NO_PI};
    const int device = space >= 0 && setns(space, CLONE_NEWNET) == 0 ? open("/dev/net/tun", O_RDWR | O_NONBLOCK) : -1;
    if (device < 0 || ioctl(device, TUNSETIFF, &request) != 0)
        die("cannot make a device in the namespace of process %s: %m", pid);
    close(space);
    return device;
}

static void enqueue(line *onto, packet *it, double arrival, double delay) {
    if (onto->busy_until - arrival > fmax(round_trip, 0.05)) {
        free(it);
        return;
    }
    onto->busy_until = fmax(onto->busy_until, arrival) + (double)it->size / bytes_per_second;
    it->due = onto->busy_until + delay;
    it->next = NULL;
    *(onto->first ? &onto->last->next : &onto->first) = it;
    onto->last = it;
}

static packet *take_due(line *from, double now) {
    packet *it = from->first;
    if (!it || it->due > now)
        return NULL;
    from->first = it->next;
    return it;
}

static bool opens_connection(const unsigned char *bytes, size_t size) {
    const size_t flags = 4 * (size_t)(bytes[0] & 15) + 13;
    return bytes[9] == 6 && flags < size && (bytes[flags] & 0x12) == 0x02; /* TCP; SYN without ACK */
}

static void take_in(int from, double now) {
    static unsigned char bytes[MOST_PACKET_BYTES];
    for (ssize_t size; (size = read(hosts[from].device, bytes, sizeof bytes)) > 0;) {
        const int to = size >= 20 && bytes[0] >> 4 == 4 ? bytes[19] - 1 : -1;
        const long rule = to >= 0 && to < host_count ? hosts[from].rules[to] : VANISHES;
        hosts[from].sent_bytes += size;
        if (rule == VANISHES || (rule == PASSES_UNLESS_OPENING && opens_connection(bytes, (size_t)size)))
            continue;
        packet *it = allocate(1, sizeof *it + (size_t)size);
        it->to = to;
        it->size = (size_t)size;
        memcpy(it->bytes, bytes, it->size);
        enqueue(&hosts[from].up, it, now, round_trip / 2);
    }
}

/* Returns the milliseconds until the next packet is due, or -1. */
static int move_on(double now) {
    double next = INFINITY;
    for (int i = 0; i < host_count; i++)
        for (packet *it; (it = take_due(&hosts[i].up, now));)
            enqueue(&hosts[it->to].down, it, it->due, 0);
    for (int i = 0; i < host_count; i++) {
        for (packet *it; (it = take_due(&hosts[i].down, now)); free(it))
            descriptor_write(hosts[i].device, it->bytes, it->size);
        next = fmin(next, hosts[i].up.first ? hosts[i].up.first->due : INFINITY);
        next = fmin(next, hosts[i].down.first ? hosts[i].down.first->due : INFINITY);
    }
    return isinf(next) ? -1 : (int)ceil(1000 * (next - now));
}

static bool obey(void) {
    char text[64], *at = text + strlen("pass");
    if (!fgets(text, sizeof text, stdin))
        return false;
    if (text_starts(text, "pass")) {
        const long from = strtol(at, &at, 10), to = strtol(at, &at, 10);
        CHECK(from >= 0 && from < host_count && to >= 0 && to < host_count);
        hosts[from].rules[to] = strtol(at, &at, 10);
    }
    for (int i = 0; i < host_count; i++)
        printf("%" PRId64 "%c", hosts[i].sent_bytes, i + 1 < host_count ? ' ' : '\n');
    return fflush(stdout) == 0;
}

int main(int argc, char **argv) {
    host_count = argc - 3;
    if (host_count < 1 || host_count > MOST_HOSTS)
        die("usage: relay ROUND_TRIP_SECONDS BITS_PER_SECOND PID...");
    round_trip = strtod(argv[1], NULL);
    bytes_per_second = strtod(argv[2], NULL) / 8;
    struct pollfd watched[MOST_HOSTS + 1] = {{STDIN_FILENO, .events = POLLIN}};
    for (int i = 0; i < host_count; i++) {
        hosts[i].device = open_device(argv[3 + i]);
        watched[i + 1] = (struct pollfd){hosts[i].device, .events = POLLIN};
        for (int to = 0; to < host_count; to++)
            hosts[i].rules[to] = PASSES;
    }
    do {
        poll(watched, (nfds_t)host_count + 1, move_on(clock_seconds()));
        for (int i = 0; i < host_count; i++)
            if (watched[i + 1].revents)
                take_in(i, clock_seconds());
    } while (!watched[0].revents || obey());
    return 0;
}
