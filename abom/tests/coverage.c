/* gcc cannot add libFuzzer's counters to the core. It calls this at each branch instead. */
#include <stdint.h>

static uint8_t counters[1 << 14] __attribute__((section("__libfuzzer_extra_counters"), used));

/* libFuzzer's own version of this only says that it is no longer supported. */
void __wrap___sanitizer_cov_trace_pc(void)
{
	counters[(uintptr_t)__builtin_return_address(0) % sizeof(counters)]++;
}
