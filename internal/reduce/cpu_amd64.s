#include "go_asm.h"
#include "textflag.h"

// COPY_BLOCK copies const_copyBlock bytes from SI to DI with the given store, and advances both.
#define COPY_BLOCK(STORE) \
	VMOVUPS (SI), Y0;            \
	VMOVUPS 32(SI), Y1;          \
	VMOVUPS 64(SI), Y2;          \
	VMOVUPS 96(SI), Y3;          \
	STORE   Y0, (DI);            \
	STORE   Y1, 32(DI);          \
	STORE   Y2, 64(DI);          \
	STORE   Y3, 96(DI);          \
	ADDQ    $const_copyBlock, SI; \
	ADDQ    $const_copyBlock, DI

// func copyCached(dst, src *byte, n int)
TEXT ·copyCached(SB), NOSPLIT, $0-24
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	MOVQ n+16(FP), CX
	PCALIGN $32

loop:
	COPY_BLOCK(VMOVAPS)
	SUBQ $const_copyBlock, CX
	JNE  loop
	VZEROUPPER
	RET

// func copyStreaming(dst, src *byte, n int)
TEXT ·copyStreaming(SB), NOSPLIT, $0-24
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	MOVQ n+16(FP), CX

loop:
	COPY_BLOCK(VMOVNTPS)
	SUBQ $const_copyBlock, CX
	JNE  loop
	VZEROUPPER
	RET

// func Pause()
TEXT ·Pause(SB), NOSPLIT, $0-0
	PAUSE
	RET

// func fence()
TEXT ·fence(SB), NOSPLIT, $0-0
	SFENCE
	RET

// func hasF16C() bool
TEXT ·hasF16C(SB), NOSPLIT, $0-1
	MOVL  $1, AX
	CPUID
	BTL   $29, CX
	SETCS ret+0(FP)
	RET
