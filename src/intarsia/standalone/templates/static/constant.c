// ${file} as constant data. The assembler finds it on the include path. Its export is ${id}.
#ifdef __wasm__
#define SECTION_FLAGS "\"\",@"
#else
#define SECTION_FLAGS "\"a\""
#endif

__asm__(
    ".section .rodata.${symbol}," SECTION_FLAGS "\n"
    ".balign 64\n"
    ".globl ${symbol}\n"
    "${symbol}:\n"
    ".incbin \"${file}\"\n"
    ".size ${symbol}, . - ${symbol}\n"
    ".text\n");
