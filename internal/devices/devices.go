// Package devices finds the GPUs of this process, on its host or on a server, and opens each once.
package devices

import (
	"errors"
	"fmt"
	"strings"
	"sync"

	"github.com/tutti/tutti/internal/gpu"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/remotegpu"
)

var opened = struct {
	sync.Mutex
	devices map[int]*gpu.Device
	adopted int
}{devices: map[int]*gpu.Device{}}

// Count returns the number of GPUs: those of a server, if the environment names one, and else this host's.
func Count() (int, error) {
	opened.Lock()
	defer opened.Unlock()
	if opened.adopted > 0 {
		return opened.adopted, nil
	} else if remotegpu.Wanted() {
		return remotegpu.Count()
	}
	return driver.Count()
}

func openDriver(ordinal int) (driver.Driver, error) {
	if remotegpu.Wanted() {
		return remotegpu.Open(ordinal)
	}
	return driver.Open(ordinal)
}

// Open returns the GPU with this ordinal; the same Device each time.
func Open(ordinal int) (*gpu.Device, error) {
	opened.Lock()
	defer opened.Unlock()
	if d := opened.devices[ordinal]; d != nil {
		return d, nil
	}
	drv, err := openDriver(ordinal)
	if err != nil {
		return nil, err
	}
	d, err := gpu.NewDevice(drv)
	if err != nil {
		return nil, err
	}
	opened.devices[ordinal] = d
	return d, nil
}

// Adopt has Count and Open find drv, under its ordinal, in place of NVIDIA's driver.
func Adopt(drv driver.Driver) error {
	d, err := gpu.NewDevice(drv)
	if err != nil {
		return err
	}
	opened.Lock()
	defer opened.Unlock()
	ordinal := drv.Info().Ordinal
	opened.devices[ordinal], opened.adopted = d, max(opened.adopted, ordinal+1)
	return nil
}

// Probe describes the GPUs of this process, after loading tutti's kernels on each.
func Probe() (string, error) {
	count, err := Count()
	if err != nil {
		return "", err
	} else if count == 0 {
		return "", errors.New("the NVIDIA driver lists no GPU")
	}
	var names []string
	var version int
	for i := range count {
		d, err := Open(i)
		if err != nil {
			return "", err
		}
		names, version = append(names, d.String()), d.Driver.Info().Version
	}
	return fmt.Sprintf("%s; CUDA %d.%d", strings.Join(names, ", "), version/1000, version%1000/10), nil
}
