#include "canonical_amd64.h"
#include "textflag.h"

// ADD_LINE adds the lines at an offset into two registers, and STORE_LINE stores those at one destination.
#define ADD_LINE(AT, A, B) \
	VMOVUPS (SI)(AT*1), A;    \
	VMOVUPS 32(SI)(AT*1), B;  \
	VADDPS  (BX)(AT*1), A, A; \
	VADDPS  32(BX)(AT*1), B, B

#define STORE_LINE(TO, AT, A, B) \
	VMOVUPS A, (TO)(AT*1); \
	VMOVUPS B, 32(TO)(AT*1)

// func addThirds(dst, dst2, a, b *byte, third int)
TEXT ·addThirds(SB), NOSPLIT, $0-40
	MOVQ         dst+0(FP), DI
	MOVQ         dst2+8(FP), R8
	MOVQ         a+16(FP), SI
	MOVQ         b+24(FP), BX
	MOVQ         third+32(FP), CX
	XORL         AX, AX
	MOVL         $0x7FC00000, R9
	VMOVD        R9, X7
	VBROADCASTSS X7, Y7
	PCALIGN      $32

lines:
	LEAQ    (AX)(CX*1), DX
	LEAQ    (AX)(CX*2), R9
	ADD_LINE(AX, Y0, Y1)
	ADD_LINE(DX, Y2, Y3)
	ADD_LINE(R9, Y4, Y5)
	VCMPPS  $3, Y0, Y1, Y8
	VCMPPS  $3, Y2, Y3, Y9
	VCMPPS  $3, Y4, Y5, Y10
	VORPS   Y8, Y9, Y8
	VORPS   Y8, Y10, Y8
	VTESTPS Y8, Y8
	JNE     nan

store:
	STORE_LINE(DI, AX, Y0, Y1)
	STORE_LINE(R8, AX, Y0, Y1)
	STORE_LINE(DI, DX, Y2, Y3)
	STORE_LINE(R8, DX, Y2, Y3)
	STORE_LINE(DI, R9, Y4, Y5)
	STORE_LINE(R8, R9, Y4, Y5)
	ADDQ $64, AX
	CMPQ AX, CX
	JB   lines
	VZEROUPPER
	RET

nan:
	CANONICAL(Y0)
	CANONICAL(Y1)
	CANONICAL(Y2)
	CANONICAL(Y3)
	CANONICAL(Y4)
	CANONICAL(Y5)
	JMP store

// func copyThirds(dst, src *byte, third int)
TEXT ·copyThirds(SB), NOSPLIT, $0-24
	MOVQ dst+0(FP), DX
	MOVQ src+8(FP), SI
	MOVQ third+16(FP), CX
	LEAQ (SI)(CX*1), BX

loop:
	VMOVUPS (SI), Y0
	VMOVUPS 32(SI), Y1
	VMOVUPS (SI)(CX*1), Y2
	VMOVUPS 32(SI)(CX*1), Y3
	VMOVUPS (SI)(CX*2), Y4
	VMOVUPS 32(SI)(CX*2), Y5
	VMOVAPS Y0, (DX)
	VMOVAPS Y1, 32(DX)
	VMOVAPS Y2, (DX)(CX*1)
	VMOVAPS Y3, 32(DX)(CX*1)
	VMOVAPS Y4, (DX)(CX*2)
	VMOVAPS Y5, 32(DX)(CX*2)
	ADDQ    $64, SI
	ADDQ    $64, DX
	CMPQ    SI, BX
	JB      loop
	VZEROUPPER
	RET
