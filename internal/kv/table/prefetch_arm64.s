#include "textflag.h"

// func prefetch(a, b, c *uint32)
TEXT ·prefetch(SB), NOSPLIT, $0-24
	MOVD a+0(FP), R0
	PRFM (R0), PLDL1KEEP
	MOVD b+8(FP), R0
	PRFM (R0), PLDL1KEEP
	MOVD c+16(FP), R0
	PRFM (R0), PLDL1KEEP
	RET
