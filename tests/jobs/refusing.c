/* Preloaded, this makes system calls fail as they do on some mounts.
 *
 * LOCK_ERRNO: every lock call fails with this number.
 * SPACE_ERRNO: so does a write past the first 16 kB of a temporary shelf, with this one.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))

static int refused(const char *variable) {
    const char *number = getenv(variable);
    if (number) errno = atoi(number);
    return number != NULL;
}

static int is_lock(int command) {
    return command == F_GETLK || command == F_SETLK || command == F_SETLKW ||
           command == F_OFD_GETLK || command == F_OFD_SETLK || command == F_OFD_SETLKW;
}

static int is_full(int file, off64_t end) {
    char link[64], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    return end > 16384 && readlink(link, path, sizeof path - 1) > 0 && strstr(path, ".sqlite.") &&
           refused("SPACE_ERRNO");
}

#define FCNTL(name)                                                                        \
    int name(int file, int command, ...) {                                                 \
        va_list rest;                                                                      \
        va_start(rest, command);                                                           \
        void *argument = va_arg(rest, void *);                                             \
        va_end(rest);                                                                      \
        if (is_lock(command) && refused("LOCK_ERRNO")) return -1;                          \
        return REAL(name)(file, command, argument);                                        \
    }
FCNTL(fcntl)
FCNTL(fcntl64)

int flock(int file, int operation) {
    return refused("LOCK_ERRNO") ? -1 : REAL(flock)(file, operation);
}

ssize_t pwrite64(int file, const void *data, size_t size, off64_t at) {
    return is_full(file, at + size) ? -1 : REAL(pwrite64)(file, data, size, at);
}

ssize_t write(int file, const void *data, size_t size) {
    int earlier = errno;
    off64_t at = lseek64(file, 0, SEEK_CUR);
    errno = earlier;
    return is_full(file, at + size) ? -1 : REAL(write)(file, data, size);
}
