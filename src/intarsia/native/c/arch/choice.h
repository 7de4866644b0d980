// PACKS_ONLY lays weights out for an instruction set that this processor may lack.
#if defined PACKS_ONLY
#include "arch/portable.h"
#elif LANES == 16
#include "arch/avx512.h"
#elif LANES == 8
#include "arch/avx2.h"
#elif defined PRODUCTS_WASM
#include "arch/wasm.h"
#elif defined PRODUCTS_NEON || defined PRODUCTS_SDOT || defined PRODUCTS_SMMLA
#include "arch/neon.h"
#else
#include "arch/portable.h"
#endif
