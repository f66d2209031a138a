//go:build !amd64 && !arm64

package reduce

func supported() []instructionSet { return []instructionSet{plainGo} }

func (t *task) run() { panic("reduce: this processor has no vector kernels") }

// Pause tells the processor that the caller is in a spin loop.
func Pause() {}
