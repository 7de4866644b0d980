#if LANES == 16
#include "arch/avx512.h"
#elif LANES == 8
#include "arch/avx2.h"
#else
#include "arch/portable.h"
#endif
