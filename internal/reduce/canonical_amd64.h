// CANONICAL replaces each NaN in the register by the one in Y7.
#define CANONICAL(Y) \
	VCMPPS    $3, Y, Y, Y6; \
	VBLENDVPS Y6, Y7, Y, Y
