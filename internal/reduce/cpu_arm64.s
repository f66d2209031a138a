#include "textflag.h"

// YIELD takes no time on a core without threads, such as Graviton's. ISB drains the pipeline, as PAUSE does on amd64.
//
// func Pause()
TEXT ·Pause(SB), NOSPLIT, $0-0
	ISB $15
	RET
