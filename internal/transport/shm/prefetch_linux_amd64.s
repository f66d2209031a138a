#include "textflag.h"

// func claim(c *cell)
TEXT ·claim(SB), NOSPLIT, $0-8
	MOVQ c+0(FP), AX
	BYTE $0x0F; BYTE $0x0D; BYTE $0x08 // PREFETCHW (AX), which the assembler lacks
	RET
