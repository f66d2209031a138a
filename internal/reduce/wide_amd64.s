#include "go_asm.h"
#include "textflag.h"

// PREFETCHW disp(R8)(AX*1), which Go's assembler lacks.
#define CLAIM(disp) BYTE $0x41; BYTE $0x0F; BYTE $0x0D; BYTE $0x8C; BYTE $0x00; LONG $(const_wideAhead+disp)

#define ADD_LINE(AT, SUM) \
	VMOVUPS AT(SI)(AX*1), SUM; \
	VADDPS  AT(BX)(AX*1), SUM, SUM

#define STORE_BLOCK(TO) \
	VMOVUPS Z0, (TO)(AX*1);    \
	VMOVUPS Z1, 64(TO)(AX*1);  \
	VMOVUPS Z2, 128(TO)(AX*1); \
	VMOVUPS Z3, 192(TO)(AX*1)

// ADD_BLOCK does const_wideBlock bytes and advances AX, unless they have a NaN.
#define ADD_BLOCK \
	ADD_LINE(0, Z0);         \
	ADD_LINE(64, Z1);        \
	ADD_LINE(128, Z2);       \
	ADD_LINE(192, Z3);       \
	VCMPPS   $3, Z0, Z1, K1; \
	VCMPPS   $3, Z2, Z3, K2; \
	KORTESTW K1, K2;         \
	JNE      done;           \
	STORE_BLOCK(R8);         \
	STORE_BLOCK(DI);         \
	ADDQ     $const_wideBlock, AX

// func addWide(dst, dst2, a, b *byte, size int) int
TEXT ·addWide(SB), NOSPLIT, $0-48
	MOVQ    dst+0(FP), DI
	MOVQ    dst2+8(FP), R8
	MOVQ    a+16(FP), SI
	MOVQ    b+24(FP), BX
	MOVQ    size+32(FP), CX
	LEAQ    -const_wideAhead(CX), DX
	XORL    AX, AX
	PCALIGN $64

claiming:
	CLAIM(0)
	CLAIM(64)
	CLAIM(128)
	CLAIM(192)
	ADD_BLOCK
	CMPQ AX, DX
	JB   claiming

last:
	ADD_BLOCK
	CMPQ AX, CX
	JB   last

done:
	VZEROUPPER
	MOVQ AX, ret+40(FP)
	RET
