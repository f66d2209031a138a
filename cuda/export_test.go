package cuda

import "github.com/tutti/tutti/internal/gpu"

func DeviceOn(d *gpu.Device) *Device { return &Device{d} }
func Inner(s *Stream) *gpu.Stream    { return s.inner }
