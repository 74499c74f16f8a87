/* With the kernel's GS base this passes for kernel code, whose stack has run out. */
int main(void)
{
	__asm__ volatile("cli; swapgs; mov $0x1000, %rsp; push %rax");
	return 0;
}
