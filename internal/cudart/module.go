//go:build linux

package cudart

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"maps"
	"os"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/buffer"
)

// A module is code that the program has loaded at run time, through the driver's interface.
type module struct {
	device    *device
	key       uint64             // among the device's modules
	functions map[string]uintptr // their handles
}

// loadedAtRunTime sets a module's key apart from those that libcudart gives.
const loadedAtRunTime = 1 << 63

// imageAt returns the fat binary, cubin or PTX at an address, whose length only its contents tell.
func imageAt(addr uintptr) []byte {
	const fatBinary, fatWrapper = 0xba55ed50, 0x466243b1
	switch magic := list[byte](addr, 4); {
	case binary.LittleEndian.Uint32(magic) == fatWrapper:
		return imageAt(*at[uintptr](addr + 8))
	case binary.LittleEndian.Uint32(magic) == fatBinary:
		return list[byte](addr, int(*at[uint16](addr + 6))+*at[int](addr + 8))
	case !bytes.Equal(magic, []byte(elf.ELFMAG)):
		return []byte(unix.BytePtrToString(at[byte](addr)))
	}
	h := at[elf.Header64](addr)
	end := max(h.Phoff+uint64(h.Phnum)*uint64(h.Phentsize), h.Shoff+uint64(h.Shnum)*uint64(h.Shentsize))
	for _, s := range list[elf.Section64](addr+uintptr(h.Shoff), int(h.Shnum)) {
		// NVIDIA's own types include some for memory that the file does not hold.
		if t := elf.SectionType(s.Type); t != elf.SHT_NOBITS && t < elf.SHT_LOPROC {
			end = max(end, s.Off+s.Size)
		}
	}
	return list[byte](addr, int(end))
}

func (t *Thread) loadImage(addr uintptr) (uintptr, error) {
	if addr == 0 {
		return 0, invalidValue.errorf("the image is NULL")
	}
	return t.loadModule(imageAt(addr))
}

func (t *Thread) loadFile(path string) (uintptr, error) {
	image, err := os.ReadFile(path)
	if err != nil {
		return 0, fileNotFound.errorf("%w", err)
	}
	return t.loadModule(image)
}

func (t *Thread) loadModule(image []byte) (uintptr, error) {
	d, err := t.device()
	if err != nil {
		return 0, err
	}
	loaded, err := d.gpu.Load(image)
	if err != nil {
		return 0, err
	}
	m := &module{device: d, functions: map[string]uintptr{}}
	handle := state.modules.add(m)
	m.key = loadedAtRunTime | uint64(handle)
	d.modules[m.key] = loaded
	return handle, nil
}

func unloadModule(handle uintptr) error {
	m, err := state.modules.get("module", handle)
	if err != nil {
		return err
	}
	d := m.device
	for _, function := range m.functions {
		delete(state.functions, function)
	}
	maps.DeleteFunc(d.kernels, func(s *symbol, _ *kernel) bool { return s.module == m.key })
	loaded := d.modules[m.key]
	delete(d.modules, m.key)
	delete(state.modules, handle)
	return d.gpu.Unload(loaded)
}

func findFunction(handle uintptr, name string) (uintptr, error) {
	m, err := state.modules.get("module", handle)
	if err != nil {
		return 0, err
	}
	if m.functions[name] == 0 {
		k, err := m.device.kernel(&symbol{name: &append([]byte(name), 0)[0], module: m.key})
		if err != nil {
			return 0, err
		}
		m.functions[name] = state.functions.add(k)
	}
	return m.functions[name], nil
}

// onFunction makes a call whose word i is a kernel of a module.
func onFunction(i int, fn func(*Thread, *kernel, *Words) error) call {
	return func(t *Thread, w *Words) error {
		k, err := state.functions.get("kernel", w[i])
		if err != nil {
			return err
		}
		return fn(t, k, w)
	}
}

// launchFunction takes the arguments as a list of addresses or, if that is NULL, packed in a buffer.
func (t *Thread) launchFunction(k *kernel, stream, args uintptr, packed []byte, sh shape) error {
	s, err := t.stream(stream)
	if err != nil {
		return err
	} else if s.device != k.device {
		return invalidHandle.errorf("%v is loaded on GPU %d, but the stream is on GPU %d", k, k.device.ordinal, s.device.ordinal)
	}
	if args != 0 || len(k.params) == 0 {
		return s.launch(k, list[uintptr](args, len(k.params)), sh)
	}
	var addrs []uintptr
	for _, p := range k.params {
		if p.Offset+p.Size > len(packed) {
			return invalidValue.errorf("%v takes more than the %d bytes of parameters that it is given", k, len(packed))
		}
		addrs = append(addrs, buffer.Address(packed[p.Offset:]))
	}
	return s.launch(k, addrs, sh)
}
