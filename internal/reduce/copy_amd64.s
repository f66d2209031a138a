#include "go_asm.h"
#include "textflag.h"

// COPY_BLOCK copies const_copyBlock bytes from SI to DX with the given store, and advances both.
#define COPY_BLOCK(STORE) \
	VMOVUPS (SI), Y0;            \
	VMOVUPS 32(SI), Y1;          \
	VMOVUPS 64(SI), Y2;          \
	VMOVUPS 96(SI), Y3;          \
	STORE   Y0, (DX);            \
	STORE   Y1, 32(DX);          \
	STORE   Y2, 64(DX);          \
	STORE   Y3, 96(DX);          \
	ADDQ    $const_copyBlock, SI; \
	ADDQ    $const_copyBlock, DX

// func copyStreaming(dst, src *byte, n int)
TEXT ·copyStreaming(SB), NOSPLIT, $0-24
	MOVQ dst+0(FP), DX
	MOVQ src+8(FP), SI
	MOVQ n+16(FP), CX

loop:
	COPY_BLOCK(VMOVNTPS)
	SUBQ $const_copyBlock, CX
	JNE  loop
	VZEROUPPER
	RET

// func copyString(dst, src *byte, n int)
TEXT ·copyString(SB), NOSPLIT, $0-24
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	MOVQ n+16(FP), CX
	REP
	MOVSB
	RET

// func fence()
TEXT ·fence(SB), NOSPLIT, $0-0
	SFENCE
	RET
