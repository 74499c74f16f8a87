/* The whole life of the VM that QEMU starts: say that init was reached, and end. */
#include <stdio.h>
#include <sys/reboot.h>
#include <termios.h>

int main(void)
{
	puts("init");
	fflush(stdout);
	tcdrain(1);
	return reboot(RB_AUTOBOOT);
}
