package verbs

import (
	"unsafe"

	"github.com/tutti/tutti/internal/buffer"
)

// A Region is registered memory. Its pages stay pinned until Close.
type Region struct {
	LocalKey, RemoteKey uint32

	mr  uintptr
	mem []byte // keeps Go's memory alive, and off the stack
}

// Register lets the device reach p, and nothing around it. The card may write it in any order, which some processors
// need for their full rate; a completion still follows its bytes. Where that cannot be had, the library drops the wish.
func (d *Device) Register(p []byte, access Access) (*Region, error) {
	r := &Region{mem: p}
	var err error
	if r.mr, err = registerMR.create(d.domain, buffer.Address(p), uintptr(len(p)), buffer.Address(p), uintptr(access|relaxedOrder)); err != nil {
		return nil, err
	}
	r.LocalKey, r.RemoteKey = at[cMR](r.mr).lkey, at[cMR](r.mr).rkey
	return r, nil
}

// Close revokes the keys. No window may be bound to the region. It does nothing on nil.
func (r *Region) Close() error {
	if r == nil {
		return nil
	}
	return destroy(deregisterMR, &r.mr)
}

// MaxWindow is the most bytes in a window. No query tells it; this is what mlx5 cards take.
const MaxWindow = 2 << 30

// A Window gives peers a part of a region, under a key that changes with each Bind.
type Window struct {
	device *Device
	mw     uintptr
}

// NewWindow makes a window that is bound to nothing.
func (d *Device) NewWindow() (*Window, error) {
	mw, err := (&function{"ibv_alloc_mw", d.ops.allocMW}).create(d.domain, windowType1)
	if err != nil {
		return nil, err
	}
	return &Window{d, mw}, nil
}

// Close revokes the window's key.
func (w *Window) Close() error {
	return destroy(&function{"ibv_dealloc_mw", w.device.ops.freeMW}, &w.mw)
}

// Bind asks to let peers read p, which lies in r, or nothing if p is empty. From the request's
// completion on, the key that it returns is the window's only one, on all connections of the device.
func (q *QP) Bind(w *Window, r *Region, p []byte) (key uint32, err error) {
	q.bind = cMWBind{flags: sendSignaled, mr: r.mr, addr: buffer.Address(p), length: uint64(len(p)), access: RemoteRead}
	err = failure("ibv_bind_mw", q.call(q.ops.bindMW, q.qp, w.mw, uintptr(unsafe.Pointer(&q.bind))))
	return at[cMW](w.mw).rkey, err
}
