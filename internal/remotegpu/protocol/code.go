package protocol

import (
	"fmt"
	"math"
	"reflect"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/job/wire"
)

// A Message is a pointer to one of this package's messages.
type Message interface{ code(c *coder) }

// Kinds has an empty message of each kind, at the index that stands for it on the wire.
var Kinds = []Message{
	&Hello{}, &Admission{}, &Welcome{}, &Answer{}, &Data{}, &Late{}, &Cancelled{}, &Heartbeat{},
	&Alloc{}, &Free{}, &Memory{}, &Reach{}, &NewStream{}, &NewEvent{}, &Elapsed{}, &Destroy{},
	&Image{}, &Load{}, &Function{}, &Global{}, &Attribute{}, &Occupancy{}, &Join{}, &Cancel{}, &Release{},
	&Launch{}, &Copy{}, &Fill{}, &Upload{}, &Download{}, &Record{}, &Wait{}, &Fence{}, &Meet{},
	&Library{}, &Printed{}, &Reserve{}, &Mirror{}, &Patch{},
}

var kindOf = func() map[reflect.Type]int {
	kinds := map[reflect.Type]int{}
	for i, m := range Kinds {
		kinds[reflect.TypeOf(m)] = i
	}
	return kinds
}()

// Append appends a message and its tag to b.
func Append(b []byte, tag uint64, m Message) []byte {
	c := coder{out: wire.Message(b).Int(kindOf[reflect.TypeOf(m)]).Uint64(tag)}
	m.code(&c)
	return c.out
}

// Parse is the inverse of Append. The message does not point into b.
func Parse(b []byte) (tag uint64, m Message, err error) {
	c := coder{in: wire.NewReader(b)}
	m = reflect.New(reflect.TypeOf(Kinds[c.in.Int(len(Kinds)-1)]).Elem()).Interface().(Message)
	tag = c.in.Uint64()
	if m.code(&c); c.in.End() != nil {
		return 0, nil, fmt.Errorf("%w: %T", c.in.Err(), m)
	}
	return tag, m, nil
}

// A coder writes fields, or reads them if it has a reader, so that each layout is written down once.
type coder struct {
	out wire.Message
	in  *wire.Reader
}

type integer interface {
	~int | ~uint8 | ~uint32 | ~uint64 | ~uintptr
}

// numbers codes values from zero up to limit.
func numbers[T integer](c *coder, limit uint64, values ...*T) {
	for _, v := range values {
		if c.in == nil {
			c.out = c.out.Uint64(uint64(*v))
		} else if n := c.in.Uint64(); n <= limit {
			*v = T(n)
		} else {
			c.in.Fail()
		}
	}
}

func (c *coder) words(values ...*uint64)      { numbers(c, math.MaxUint64, values...) }
func (c *coder) addrs(values ...*driver.Ptr)  { numbers(c, math.MaxUint64, values...) }
func (c *coder) sizes(values ...*int)         { numbers(c, maxBytes, values...) }
func (c *coder) counts(values ...*int)        { numbers(c, math.MaxInt32, values...) }
func (c *coder) memberSets(values ...*uint32) { numbers(c, math.MaxUint32, values...) }

func (c *coder) signed(v *int32) {
	bits := uint32(*v)
	if numbers(c, math.MaxUint32, &bits); c.in != nil {
		*v = int32(bits)
	}
}

func (c *coder) flag(v *bool) {
	if c.in == nil {
		c.out = c.out.Bool(*v)
	} else {
		*v = c.in.Bool()
	}
}

func (c *coder) bytes(v *[]byte, limit int) {
	if c.in == nil {
		c.out = c.out.Bytes(*v)
	} else {
		*v = append([]byte(nil), c.in.Bytes(limit)...)
	}
}

func (c *coder) text(v *string, limit int) {
	if c.in == nil {
		c.out = c.out.Text(*v, limit)
	} else {
		*v = c.in.Text(limit)
	}
}

func (c *coder) array(v []byte) {
	if c.in == nil {
		c.out = c.out.Bytes(v)
	} else if copy(v, c.in.Bytes(len(v))) != len(v) {
		c.in.Fail()
	}
}

// list grows a list only as its items turn out to be there, so that a short message cannot claim much memory.
func list[T any](c *coder, items *[]T, limit int, code func(*T)) {
	if c.in == nil {
		c.out = c.out.Int(len(*items))
		for i := range *items {
			code(&(*items)[i])
		}
		return
	}
	for i, n := 0, c.in.Count(limit); i < n && c.in.Err() == nil; i++ {
		*items = append(*items, *new(T))
		code(&(*items)[i])
	}
}

func (c *coder) block(b *driver.Block) { c.addrs(&b.Addr); c.sizes(&b.Width, &b.Rows, &b.Pitch) }

func (m *Hello) code(c *coder) {
	c.bytes(&m.Job, 32)
	c.text(&m.Host, 255)
	c.text(&m.Program, 255)
}

func (m *Admission) code(c *coder) { c.text(&m.Refusal, maxText); c.bytes(&m.Status, maxMessage) }

func (m *Welcome) code(c *coder) {
	c.array(m.Worker[:])
	list(c, &m.Devices, MaxDevices, func(d *Device) {
		c.counts(&d.Ordinal, &d.Multiprocessors, &d.Version)
		c.text(&d.Name, 256)
		c.array(d.UUID[:])
		list(c, &d.Attributes, 1024, c.signed)
	})
}

func (m *Answer) code(c *coder) {
	c.counts(&m.Error.Code)
	c.text(&m.Error.Text, maxText)
	c.flag(&m.Fatal)
	list(c, &m.Values, 2*MaxParams, func(v *uint64) { c.words(v) })
}

func (m *Cancelled) code(c *coder) {
	c.words(&m.Group)
	for i := range m.Members {
		numbers(c, MaxMembers-1, &m.Members[i])
		c.bytes(&m.Signatures[i], MaxSignature)
	}
}

func (m *Launch) code(c *coder) {
	c.words(&m.Stream, &m.Function)
	for i := range 3 {
		c.counts(&m.Grid.Blocks[i], &m.Grid.Threads[i])
	}
	c.counts(&m.Grid.SharedBytes)
	c.counts(&m.Cluster[0], &m.Cluster[1], &m.Cluster[2])
	c.flag(&m.Cooperative)
	c.bytes(&m.Params, MaxParams)
}

func (m *Library) code(c *coder) {
	c.words(&m.Stream)
	c.counts(&m.Device)
	c.bytes(&m.Request, maxMessage)
}

func (m *Meet) code(c *coder) {
	c.words(&m.Stream)
	list(c, &m.Parts, MaxParts, func(p *Part) {
		c.words(&p.Group, &p.Channel, &p.Number)
		numbers(c, MaxMembers, &p.Member, &p.Members)
		c.bytes(&p.Signature, MaxSignature)
		c.addrs(&p.Dst.Addr, &p.Src.Addr)
		c.sizes(&p.Dst.Bytes, &p.Src.Bytes)
		numbers(c, math.MaxUint8, &p.In, &p.Out)
		numbers(c, math.MaxUint8, &p.Op)
		c.counts(&p.Divide)
		list(c, &p.Moves, MaxMembers*MaxMembers, func(v *Move) {
			c.memberSets(&v.Dsts, &v.Srcs)
			c.sizes(&v.DstAt, &v.SrcAt, &v.Count)
		})
	})
}

func (m *Patch) code(c *coder) {
	list(c, &m.Runs, MaxRuns, func(r *Run) {
		c.words(&r.Mirror)
		c.sizes(&r.At)
		c.bytes(&r.Words, 8*MaxRun)
		c.bytes(&r.Changed, MaxRun)
	})
}

func (*Data) code(*coder)          {}
func (*Heartbeat) code(*coder)     {}
func (*Image) code(*coder)         {}
func (m *Late) code(c *coder)      { c.words(&m.Group); c.memberSets(&m.Members) }
func (m *Printed) code(c *coder)   { c.flag(&m.Error); c.bytes(&m.Text, MaxPayload) }
func (m *Alloc) code(c *coder)     { c.counts(&m.Device); c.sizes(&m.Bytes) }
func (m *Reserve) code(c *coder)   { c.words(&m.ID); c.addrs(&m.Addr); c.sizes(&m.Bytes) }
func (m *Mirror) code(c *coder)    { c.words(&m.ID); c.counts(&m.Device) }
func (m *Free) code(c *coder)      { c.addrs(&m.Addr) }
func (m *Memory) code(c *coder)    { c.counts(&m.Device) }
func (m *Reach) code(c *coder)     { c.counts(&m.Device, &m.Peer) }
func (m *NewStream) code(c *coder) { c.words(&m.ID); c.counts(&m.Device); c.flag(&m.Urgent) }
func (m *NewEvent) code(c *coder)  { c.words(&m.ID); c.counts(&m.Device); c.flag(&m.Timing) }
func (m *Elapsed) code(c *coder)   { c.words(&m.From, &m.To) }
func (m *Destroy) code(c *coder)   { c.words(&m.ID) }
func (m *Load) code(c *coder)      { c.words(&m.ID); c.counts(&m.Device); c.array(m.Hash[:]) }
func (m *Function) code(c *coder)  { c.words(&m.ID, &m.Module); c.text(&m.Name, MaxName) }
func (m *Global) code(c *coder)    { c.words(&m.Module); c.text(&m.Name, MaxName) }
func (m *Attribute) code(c *coder) {
	c.words(&m.Function)
	c.counts(&m.Which)
	c.signed(&m.Value)
	c.flag(&m.Set)
}
func (m *Occupancy) code(c *coder) { c.words(&m.Function); c.counts(&m.Threads, &m.SharedBytes) }
func (m *Join) code(c *coder)      { c.words(&m.ID); c.array(m.Name[:]) }
func (m *Cancel) code(c *coder)    { c.words(&m.Group) }
func (m *Release) code(c *coder)   { c.words(&m.Stream) }
func (m *Copy) code(c *coder) {
	c.words(&m.Stream)
	c.block(&m.Dst)
	c.addrs(&m.Src)
	c.sizes(&m.SrcPitch)
}
func (m *Fill) code(c *coder) {
	c.words(&m.Stream)
	c.block(&m.Dst)
	numbers(c, math.MaxUint8, &m.Value)
}
func (m *Upload) code(c *coder)   { c.words(&m.Stream); c.block(&m.Dst) }
func (m *Download) code(c *coder) { c.words(&m.Stream); c.block(&m.Src) }
func (m *Record) code(c *coder)   { c.words(&m.Stream, &m.Event) }
func (m *Wait) code(c *coder)     { c.words(&m.Stream, &m.Event) }
func (m *Fence) code(c *coder)    { c.words(&m.Stream); c.flag(&m.Hold) }
