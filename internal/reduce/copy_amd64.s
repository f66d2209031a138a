#include "go_asm.h"
#include "prefetch_amd64.h"
#include "textflag.h"

// Asking early for the lines to be written makes a copy into a ring that another core reads about
// 15% faster from 32 KiB on, on an EPYC 7003. There REP MOVSB and prefetching the source were slower.
#define AHEAD 1024
#define MIN_PREFETCH 8192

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

// func copyCached(dst, src *byte, n int)
TEXT ·copyCached(SB), NOSPLIT, $0-24
	MOVQ dst+0(FP), DX
	MOVQ src+8(FP), SI
	MOVQ n+16(FP), CX
	CMPQ CX, $MIN_PREFETCH
	JB   loop

prefetching:
	PREFETCHW_DX(AHEAD)
	PREFETCHW_DX(AHEAD+64)
	COPY_BLOCK(VMOVAPS)
	SUBQ $const_copyBlock, CX
	CMPQ CX, $AHEAD
	JA   prefetching

loop:
	COPY_BLOCK(VMOVAPS)
	SUBQ $const_copyBlock, CX
	JNE  loop
	VZEROUPPER
	RET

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

// func fence()
TEXT ·fence(SB), NOSPLIT, $0-0
	SFENCE
	RET
