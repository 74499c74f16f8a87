// build: musl-gcc -static
#include "processes.h"
