//go:build !linux || tutti_static

package driver

// NVIDIA is the Host of this machine's GPUs.
type NVIDIA struct{}

func (NVIDIA) Count() (int, error)                 { return 0, errAbsent }
func (NVIDIA) Describe(int) (Info, []int32, error) { return Info{}, nil, errAbsent }
func (NVIDIA) Open(int) (Runtime, error)           { return nil, errAbsent }

// UnbufferOutput does nothing, since no driver prints.
func UnbufferOutput() {}
