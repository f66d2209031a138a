package reduce

// supported lists this processor's instruction sets, the best first. All of arm64 has NEON.
func supported() []instructionSet { return []instructionSet{neon, plainGo} }

func (t *task) run() { foldNEON(t) }

// Pause tells the processor that the caller is in a spin loop.
func Pause()
