// What a program with no heap and no files needs besides ${name}.h. main.c shows its use.
#ifndef ${name}_INTARSIA_STATIC_H
#define ${name}_INTARSIA_STATIC_H

#include "${name}.h"

#ifdef __cplusplus
extern "C" {
#endif

// For `weights` in the options, and for `checks` in the self-test. Each is linked only if it is used.
extern const unsigned char ${name}_weights[${weights_bytes}], ${name}_checks[${checks_bytes}];

#ifdef __cplusplus
}
#endif

// The `memory` of a call at the shapes below, and of the self-test. For other shapes, ask ${name}_prepare.
#define ${NAME}_TABLE_BYTES ((${table_bytes} + ${table_pointers} * sizeof(void *) + INTARSIA_ALIGNMENT - 1) / INTARSIA_ALIGNMENT * INTARSIA_ALIGNMENT)
#define ${NAME}_MEMORY_BYTES (${NAME}_TABLE_BYTES + ${memory_bytes})
#define ${NAME}_CHECK_MEMORY_BYTES (${NAME}_TABLE_BYTES + ${check_memory_bytes})
${stack}
// The elements of each tensor of "forward".
${counts}

#endif
