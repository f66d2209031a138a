// PREFETCHW_DX(disp) is PREFETCHW disp(DX), which Go's assembler lacks: it asks for a cache line
// with the right to write it. Processors that have AVX2 but not this instruction ignore it.
#define PREFETCHW_DX(disp) BYTE $0x0F; BYTE $0x0D; BYTE $0x8A; LONG $(disp)
