/* What critest expects of its image "nonewprivs". */
#include <stdio.h>
#include <unistd.h>

int main(void)
{
	return printf("Effective uid: %d\n", geteuid()) < 0;
}
