#include "textflag.h"

// CANONICAL replaces each NaN in the register by the one in Y7.
#define CANONICAL(Y) \
	VCMPPS    $3, Y, Y, Y6; \
	VBLENDVPS Y6, Y7, Y, Y

// func addPair(dst, dst2, a, b *byte, size int)
TEXT ·addPair(SB), NOSPLIT, $0-40
	MOVQ dst+0(FP), DI
	MOVQ dst2+8(FP), R8
	MOVQ a+16(FP), SI
	MOVQ b+24(FP), BX
	MOVQ size+32(FP), CX
	XORL AX, AX
	MOVL $0x7FC00000, R9
	CMPQ CX, $32
	JAE  vectors

single:
	VMOVSS   (SI)(AX*1), X0
	VADDSS   (BX)(AX*1), X0, X0
	VUCOMISS X0, X0
	JPS      singleNaN

singleStore:
	VMOVSS X0, (DI)(AX*1)
	VMOVSS X0, (R8)(AX*1)
	ADDQ   $4, AX
	CMPQ   AX, CX
	JB     single
	RET

singleNaN:
	VMOVD R9, X0
	JMP   singleStore

vectors:
	VMOVD        R9, X7
	VBROADCASTSS X7, Y7
	LEAQ    -128(CX), DX
	CMPQ    AX, DX
	JGT     vector
	PCALIGN $32

block:
	VMOVUPS (SI)(AX*1), Y0
	VMOVUPS 32(SI)(AX*1), Y1
	VMOVUPS 64(SI)(AX*1), Y2
	VMOVUPS 96(SI)(AX*1), Y3
	VADDPS  (BX)(AX*1), Y0, Y0
	VADDPS  32(BX)(AX*1), Y1, Y1
	VADDPS  64(BX)(AX*1), Y2, Y2
	VADDPS  96(BX)(AX*1), Y3, Y3
	VCMPPS  $3, Y0, Y1, Y4
	VCMPPS  $3, Y2, Y3, Y5
	VORPS   Y4, Y5, Y4
	VTESTPS Y4, Y4
	JNE     blockNaN

blockStore:
	VMOVUPS Y0, (DI)(AX*1)
	VMOVUPS Y1, 32(DI)(AX*1)
	VMOVUPS Y2, 64(DI)(AX*1)
	VMOVUPS Y3, 96(DI)(AX*1)
	CMPQ    DI, R8
	JNE     blockAgain
	ADDQ    $128, AX
	CMPQ    AX, DX
	JLE     block
	JMP     vector

blockAgain:
	VMOVUPS Y0, (R8)(AX*1)
	VMOVUPS Y1, 32(R8)(AX*1)
	VMOVUPS Y2, 64(R8)(AX*1)
	VMOVUPS Y3, 96(R8)(AX*1)
	ADDQ    $128, AX
	CMPQ    AX, DX
	JLE     block

vector:
	LEAQ    32(AX), DX
	CMPQ    DX, CX
	JA      done
	VMOVUPS (SI)(AX*1), Y0
	VADDPS  (BX)(AX*1), Y0, Y0
	CANONICAL(Y0)
	VMOVUPS Y0, (DI)(AX*1)
	VMOVUPS Y0, (R8)(AX*1)
	MOVQ    DX, AX
	JMP     vector

done:
	VZEROUPPER
	CMPQ AX, CX
	JB   single
	RET

blockNaN:
	CANONICAL(Y0)
	CANONICAL(Y1)
	CANONICAL(Y2)
	CANONICAL(Y3)
	JMP blockStore
