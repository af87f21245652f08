/* Calls the kernel once each time that it is continued. Standard input is the memory that holds the
 * arrays, and the arguments are its size and their offsets. Nothing here is trusted. */
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

void kernel(void *, void *, void *, void *);

int main(int count, char **words) {
  char *memory = mmap(0, atol(words[1]), PROT_READ | PROT_WRITE, MAP_SHARED, 0, 0), *at[4] = {0};
  for (int i = 2; i < count; i++) at[i - 2] = memory + atol(words[i]);
  for (pid_t self = getpid();;) {
    kill(self, SIGSTOP);
    kernel(at[0], at[1], at[2], at[3]);
  }
}
