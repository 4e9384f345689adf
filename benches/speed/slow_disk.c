/* Preloaded into a relay, this makes each of its syncs take 8 ms longer. */
#include <sys/syscall.h>
#include <unistd.h>

int fsync(int file) {
    usleep(8000);
    return syscall(SYS_fsync, file);
}

int fdatasync(int file) {
    usleep(8000);
    return syscall(SYS_fdatasync, file);
}
