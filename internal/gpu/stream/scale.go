package stream

import (
	"bytes"
	"encoding/binary"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/kernels"
	"github.com/tutti/tutti/internal/gpu/mem"
)

// A factor multiplies the source of a pre-multiplied sum, piece by piece as that is staged.
type factor struct {
	source driver.Ptr // zero for none
	bytes  int
	typ    elem.Type
	scalar driver.Ptr
}

// Scale has Load multiply src, for the rest of the call, by the one element of v, which is on the host or the GPU.
func (st *State) Scale(src mem.Region, v buffer.View) {
	scalar, filled := st.TakeScratch(kernels.ScalarBytes).Addr, v.Size()
	if v.Device() == nil {
		st.add(driver.FlagOp{Flag: scalar, Value: binary.NativeEndian.Uint64(bytes.Repeat(v.Bytes(), 8))})
		filled = 8
	} else {
		st.Copy(scalar, v.Addr(), filled)
	}
	for ; filled < kernels.ScalarBytes; filled *= 2 {
		st.Copy(scalar+driver.Ptr(filled), scalar, filled)
	}
	st.factor = factor{src.Addr, src.Bytes, v.Type(), scalar}
}

// Scales reports whether r has to be multiplied.
func (st *State) Scales(r mem.Region) bool {
	return r.Addr-st.factor.source < uintptr(st.factor.bytes)
}

// Load copies some bytes of a call's source to a staging buffer.
func (st *State) Load(dst driver.Ptr, r mem.Region, offset, bytes int) {
	src := r.Addr + driver.Ptr(offset)
	if !st.Scales(r) || r.In.Foreign {
		st.Copy(dst, src, bytes)
		src = dst
	}
	if f := &st.factor; st.Scales(r) && st.Flush() {
		var batch kernels.Batch // the state's own may be in use
		batch.Begin(st.session.Device.Kernels, st.Stream.Handle, kernels.Spec{In: f.typ, Out: f.typ, Op: elem.Prod, Scalar: true}, st.session.AbortFlag)
		batch.Add([]driver.Ptr{dst}, []driver.Ptr{src, f.scalar}, bytes/f.typ.Size())
		st.Check(batch.End())
	}
}
