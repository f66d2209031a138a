//go:build linux

package cudart

import (
	"encoding/binary"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/gpu/driver"
)

// A symbol is how a kernel or a variable begins that libcudart has registered, and never frees. One of a module that
// was loaded at run time has no image.
type symbol struct {
	_          uintptr
	name       *byte
	module     uint64
	image      uintptr
	imageBytes int
}

func (s *symbol) String() string { return unix.BytePtrToString(s.name) }

// module sends the program's code to the server when it is first used.
func (d *device) module(s *symbol) (m driver.Module, err error) {
	m, ok := d.modules[s.module]
	if !ok {
		if m, err = d.gpu.Load(list[byte](s.image, s.imageBytes)); err == nil {
			d.modules[s.module] = m
		}
	}
	return m, err
}

type variable struct {
	addr  driver.Ptr
	bytes int
}

func (t *Thread) variable(out *variable, s *symbol) error {
	d, err := t.device()
	if err != nil {
		return err
	}
	v, ok := d.variables[s]
	if !ok {
		m, err := d.module(s)
		if err != nil {
			return err
		} else if v.addr, v.bytes, err = d.gpu.Global(m, s.String()); err != nil {
			return err
		}
		d.variables[s] = v
	}
	*out = v
	return nil
}

type kernel struct {
	*symbol
	device   *device
	function driver.Function
	params   []driver.Param

	// The server's answers, until an attribute is set.
	attributes  map[int]int32
	occupancies map[[2]int]int32
}

// kernelAttributes has the value of each CUfunction_attribute.
type kernelAttributes [16]int32

const (
	kernelMaxThreads = 0
	kernelMaxShared  = 8
)

func (d *device) kernel(s *symbol) (*kernel, error) {
	if k := d.kernels[s]; k != nil {
		return k, nil
	}
	m, err := d.module(s)
	if err != nil {
		return nil, err
	}
	k := &kernel{symbol: s, device: d, attributes: map[int]int32{}, occupancies: map[[2]int]int32{}}
	if k.function, err = d.gpu.Function(m, s.String()); err != nil {
		return nil, err
	} else if k.params, err = d.gpu.Params(k.function); err != nil {
		return nil, err
	}
	d.kernels[s] = k
	return k, nil
}

func (k *kernel) attribute(which int) (int32, error) {
	if v, ok := k.attributes[which]; ok {
		return v, nil
	}
	v, err := k.device.gpu.FuncAttribute(k.function, which)
	if err == nil {
		k.attributes[which] = int32(v)
	}
	return int32(v), err
}

func (k *kernel) describe(all *kernelAttributes) (err error) {
	for which := 0; which < len(all) && err == nil; which++ {
		all[which], err = k.attribute(which)
	}
	return err
}

// set is free if it changes nothing, since libraries set an attribute before each launch.
func (k *kernel) set(which, value int) error {
	if old, ok := k.attributes[which]; ok && int(old) == value && which >= kernelMaxShared {
		return nil
	}
	if err := k.device.gpu.SetFuncAttribute(k.function, which, value); err != nil {
		return err
	}
	k.attributes[which] = int32(value)
	clear(k.occupancies)
	return nil
}

func (k *kernel) occupancy(out *int32, threads int, shared uintptr) error {
	if out == nil {
		return errNoPlace
	}
	key := [2]int{threads, int(min(shared, 1<<30))}
	if _, ok := k.occupancies[key]; !ok {
		blocks, err := k.device.gpu.Occupancy(k.function, key[0], key[1])
		if err != nil {
			return err
		}
		k.occupancies[key] = int32(blocks)
	}
	*out = k.occupancies[key]
	return nil
}

type shape struct {
	blocks, threads [3]uintptr
	shared          uintptr
	cooperative     bool
	impossible      code       // which differs among CUDA's versions
	cluster         [3]uintptr // zero for none
}

// grid refuses here what the server would refuse too late for the launch to return it.
func (k *kernel) grid(s shape) (g driver.Grid, err error) {
	limits, blocks, threads := &k.device.attributes, 1, 1
	for i := range 3 {
		g.Blocks[i], g.Threads[i] = int(s.blocks[i]), int(s.threads[i])
		blocks, threads = blocks*g.Blocks[i], threads*g.Threads[i]
		if g.Blocks[i] < 1 || g.Blocks[i] > int(limits[attrMaxGrid+i]) ||
			g.Threads[i] < 1 || g.Threads[i] > int(limits[attrMaxBlock+i]) || threads > int(limits[attrMaxThreads]) {
			return g, s.impossible.errorf("%v: the GPU cannot run %v blocks of %v threads", k, s.blocks, s.threads)
		}
	}
	if most, err := k.attribute(kernelMaxThreads); err != nil {
		return g, err
	} else if threads > int(most) {
		return g, invalidValue.errorf("%v can have %d threads in a block, not %d", k, most, threads)
	}
	if g.SharedBytes = int(s.shared); s.shared > 0 {
		if most, err := k.attribute(kernelMaxShared); err != nil {
			return g, err
		} else if s.shared > uintptr(most) {
			return g, invalidValue.errorf("%v can have %d bytes of dynamic shared memory, not %d; see cudaFuncSetAttribute", k, most, s.shared)
		}
	}
	if s.cooperative {
		var each int32
		if err := k.occupancy(&each, threads, s.shared); err != nil {
			return g, err
		} else if most := int(each * limits[attrMultiprocessors]); blocks > most {
			return g, cooperativeTooBig.errorf("%d blocks of %v can run at once, not %d", most, k, blocks)
		}
	}
	return g, nil
}

// pack lays out the arguments at a list of addresses. Pinned memory that they may point to gets a mirror.
func (k *kernel) pack(args []uintptr) (packed []byte, err error) {
	if len(k.params) == 0 {
		return nil, nil
	}
	last := k.params[len(k.params)-1]
	packed = make([]byte, last.Offset+last.Size)
	for i, arg := range args {
		p := k.params[i]
		copy(packed[p.Offset:], list[byte](arg, p.Size))
	}
	for at := 0; at+8 <= len(packed) && len(state.pinned) > 0 && err == nil; at += 8 {
		word := uintptr(binary.NativeEndian.Uint64(packed[at:]))
		if p := findPinned(word); p != nil && (p.described || !k.hasLeftovers(at)) {
			err = p.mirrorInPlace(word)
		}
	}
	return packed, err
}

// hasLeftovers reports whether an offset lies in a large parameter of one of PyTorch's own kernels. Those are tables
// that are partly filled, so the rest is what the stack held, such as the address of a batch that was just copied.
// PyTorch gives its kernels no tensors of the host.
func (k *kernel) hasLeftovers(offset int) bool {
	const large, namespace = 256, "_ZN2at"
	return strings.Contains(k.String(), namespace) && slices.ContainsFunc(k.params, func(p driver.Param) bool {
		return p.Size > large && p.Offset <= offset && offset < p.Offset+p.Size
	})
}

// clusters is grid for the shape of the clusters.
func (k *kernel) clusters(s shape) (cluster [3]int, err error) {
	if s.cluster == [3]uintptr{} {
		return cluster, nil
	} else if s.cooperative || k.device.attributes[attrClusters] == 0 {
		return cluster, notSupported.errorf("%v: the GPU has no clusters, or the launch is also cooperative", k)
	}
	for i, n := range s.cluster {
		if cluster[i] = int(n); n == 0 || s.blocks[i]%n != 0 {
			return cluster, invalidCluster.errorf("%v: clusters of %v blocks do not divide %v blocks", k, s.cluster, s.blocks)
		}
	}
	return cluster, nil
}

func (s *stream) launchSymbol(sym *symbol, args uintptr, sh shape) error {
	k, err := s.device.kernel(sym)
	if err != nil {
		return err
	} else if args == 0 && len(k.params) > 0 {
		return invalidValue.errorf("%v takes %d arguments, but their list is NULL", k, len(k.params))
	}
	return s.launch(k, list[uintptr](args, len(k.params)), sh)
}

func (s *stream) launch(k *kernel, args []uintptr, sh shape) error {
	d := s.device
	grid, err := k.grid(sh)
	if err != nil {
		return err
	}
	cluster, err := k.clusters(sh)
	if err != nil {
		return err
	}
	params, err := k.pack(args)
	if err != nil {
		return err
	}
	return s.submit(func(s *stream) error {
		if s.device != d {
			return invalidValue.errorf("the graph was captured on GPU %d, but the stream is on GPU %d", d.ordinal, s.device.ordinal)
		}
		return s.queue(func() error {
			if sh.cooperative {
				return d.gpu.LaunchCooperative(s.handle, k.function, grid, params)
			} else if cluster != [3]int{} {
				return d.gpu.LaunchClusters(s.handle, k.function, grid, cluster, params)
			}
			return d.gpu.Launch(s.handle, k.function, grid, params)
		})
	})
}
