/* Becomes the static program that it is given, which can then only compute, get memory, and stop
 * itself. It has no files, threads, timers or other signals, so it cannot run off the clock. */
#include <errno.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifdef __x86_64__
#define MACHINE AUDIT_ARCH_X86_64
#else
#define MACHINE AUDIT_ARCH_AARCH64
#endif

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define IF_EQUAL(value) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, 1)
#define UNLESS_EQUAL(value) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 1, 0)
#define ALLOW BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)
#define REFUSE BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM)
#define MAY(call) IF_EQUAL(SYS_##call), ALLOW

int main(int count, char **words) {
  struct rlimit seconds = {20, 20}, bytes = {1 << 29, 1 << 29};
  unsigned key[2]; /* only this execve is allowed, or a kernel could become the expert */
  if (getentropy(key, sizeof key)) return 1;
  struct sock_filter rules[] = {
      LOAD(arch), UNLESS_EQUAL(MACHINE), REFUSE,
      LOAD(nr), MAY(exit_group), MAY(getpid), MAY(set_tid_address),
      MAY(brk), MAY(mmap), MAY(munmap), MAY(mremap), MAY(mprotect),
#ifdef __x86_64__
      MAY(arch_prctl),
#endif
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_execve, 0, 7),
      LOAD(args[3]), UNLESS_EQUAL(key[0]), REFUSE,
      LOAD(args[4]), UNLESS_EQUAL(key[1]), REFUSE,
      ALLOW,
      UNLESS_EQUAL(SYS_kill), REFUSE,
      LOAD(args[0]), UNLESS_EQUAL(getpid()), REFUSE,
      LOAD(args[1]), UNLESS_EQUAL(SIGSTOP), REFUSE,
      ALLOW};
  struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
  if (setrlimit(RLIMIT_CPU, &seconds) || setrlimit(RLIMIT_AS, &bytes) ||
      prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter))
    return 1;
  return syscall(SYS_execve, words[1], words + 1, words + count, (long)key[0], (long)key[1]);
}
