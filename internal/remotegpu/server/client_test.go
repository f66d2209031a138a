//go:build linux && !tutti_static

package server

import (
	"errors"
	"os"
	"reflect"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/gputest"
	"github.com/tutti/tutti/internal/remotegpu/protocol"
)

// The IDs that a rawClient starts with.
const (
	aStream = iota + 1
	otherStream
	anEvent
	aGroup
	aModule
	aKernel
	unusedID
)

const roomBytes = 4096

// A rawClient is a client that checks nothing, of a worker in this process.
type rawClient struct {
	*testing.T
	conn    *protocol.Conn
	host    *gputest.Host
	worker  *worker
	answers chan protocol.Frame
	served  chan struct{}
	room    driver.Ptr // of roomBytes
}

func connectRaw(t *testing.T) *rawClient {
	nothing := gputest.Kernel{Params: []driver.Param{{Size: 8}}, Run: func(*gputest.Fake, driver.Grid, []byte, func(string) driver.Ptr) {}}
	v := &rawClient{T: t, host: &gputest.Host{Kernels: map[string]gputest.Kernel{"k": nothing}}}
	v.worker, v.answers, v.served = newWorker(v.host, 1<<20), make(chan protocol.Frame, 1<<12), make(chan struct{})
	near, far, err := socketPair()
	if err != nil {
		t.Fatal(err)
	}
	v.conn = v.connect(near)
	theirs := v.connect(far)
	go func() { defer close(v.served); v.worker.serve(theirs, 0) }()
	go func() {
		defer close(v.answers)
		for f, err := v.conn.Receive(); err == nil && v.conn.SkipPayload(f.Payload) == nil; f, err = v.conn.Receive() {
			if _, ok := f.Message.(*protocol.Answer); ok && len(v.answers) < cap(v.answers) {
				v.answers <- f
			}
		}
	}()
	v.conn.Add(0, &protocol.Image{}, []byte("ptx"))
	for _, m := range []protocol.Message{
		&protocol.NewStream{ID: aStream}, &protocol.NewStream{ID: otherStream}, &protocol.NewEvent{ID: anEvent, Timing: true},
		&protocol.Join{ID: aGroup}, &protocol.Load{ID: aModule}, &protocol.Function{ID: aKernel, Module: aModule, Name: "k"},
	} {
		v.conn.Add(0, m, nil)
	}
	v.conn.Send(1, &protocol.Alloc{Bytes: roomBytes}, nil)
	v.room = driver.Ptr((<-v.answers).Message.(*protocol.Answer).Values[0])
	return v
}

func (v *rawClient) connect(file *os.File) *protocol.Conn {
	conn, err := unixConn(file)
	if err != nil {
		v.Fatal(err)
	}
	socket, err := protocol.NewSocket(conn)
	if err != nil {
		v.Fatal(err)
	}
	return protocol.NewConn(socket, socket)
}

// leave hangs up, and checks that the GPU is unharmed and that nothing is left on it but what the job keeps.
func (v *rawClient) leave() {
	v.conn.Close()
	select {
	case <-v.served:
	case <-time.After(time.Minute):
		v.Fatal("the worker has not let go of its client")
	}
	d, _ := v.worker.device(0)
	staged := len(v.worker.staging)
	if blocks, handles := v.host.Fake.Blocks()-1-staged, v.host.Handles()-1-len(d.spare)-len(d.spareTimed); blocks != 0 || handles != 0 || d.Err() != nil {
		v.Errorf("%d blocks and %d handles are left, and the GPU's fault is %v", blocks, handles, d.Err())
	}
	if r := v.worker.report(); r.Memory != 0 || len(v.worker.groups) != 0 {
		v.Errorf("%d bytes are charged, and %d groups are left", r.Memory, len(v.worker.groups))
	}
	err := d.Free(d.abortFlag.Addr) // a real worker's end does this
	for _, s := range v.worker.staging {
		if len(s.small) != smallChunks || len(s.large) != largeChunks {
			v.Errorf("only %d and %d chunks have come back", len(s.small), len(s.large))
		}
		first := ^driver.Ptr(0)
		for len(s.small) > 0 {
			first = min(first, (<-s.small).addr)
		}
		err = errors.Join(err, unix.Munmap(v.host.Fake.Bytes(first, smallChunk*smallChunks+protocol.MaxPayload*largeChunks)))
	}
	if err != nil {
		v.Error(err)
	}
}

// copyWithin is a meeting of one, which moves bytes from the start of a range to an offset in it.
func copyWithin(r protocol.Range, at, count int) *protocol.Meet {
	return &protocol.Meet{Stream: aStream, Parts: []protocol.Part{{
		Group: aGroup, Members: 1, Dst: r, Src: r, In: elem.Uint8, Out: elem.Uint8, Moves: []protocol.Move{{Dsts: 1, Srcs: 1, DstAt: at, Count: count}},
	}}}
}

// badCalls returns calls on memory at room, each by what its refusal mentions.
func badCalls(room driver.Ptr) map[string][]protocol.Message {
	whole, over := protocol.Range{Addr: room, Bytes: roomBytes}, driver.Line(room+1, roomBytes)
	strayMember, strayType, strayMove := copyWithin(whole, 8, 8), copyWithin(whole, 8, 8), copyWithin(whole, 8, 8)
	strayMember.Parts[0].Member, strayType.Parts[0].Out, strayMove.Parts[0].Moves[0].Srcs = 1, 200, 2
	return map[string][]protocol.Message{
		"past the end": {
			&protocol.Fill{Stream: aStream, Dst: over}, &protocol.Upload{Stream: aStream, Dst: over}, &protocol.Download{Stream: aStream, Src: over},
			&protocol.Copy{Stream: aStream, Dst: driver.Block{Addr: room, Width: 1, Rows: 2, Pitch: 1}, Src: room, SrcPitch: roomBytes},
			copyWithin(protocol.Range{Addr: room, Bytes: roomBytes + 1}, 8, 8),
		},
		"not GPU memory":  {&protocol.Download{Stream: aStream, Src: driver.Line(room-1, 1)}},
		"there cannot be": {&protocol.Fill{Stream: aStream, Dst: driver.Block{Addr: room, Width: 16, Rows: 1 << 60, Pitch: 16}}},
		"cannot mirror":   {&protocol.Reserve{ID: unusedID}},
		"no addresses":    {&protocol.Reserve{ID: unusedID, Addr: room, Bytes: 1 << 60}},
		"no allocation":   {&protocol.Free{Addr: room + 1}},
		"quota":           {&protocol.Alloc{Bytes: 1 << 60}},
		"no GPU 64":       {&protocol.Alloc{Device: 64, Bytes: 1}, &protocol.Reach{Peer: 64}, &protocol.NewStream{ID: unusedID, Device: 64}},
		"is taken":        {&protocol.NewEvent{ID: aStream}},
		"another kind": {
			&protocol.Fence{Stream: anEvent}, &protocol.Record{Stream: aStream, Event: aStream}, &protocol.Destroy{ID: unusedID},
			&protocol.Launch{Stream: aStream, Function: aModule}, &protocol.Cancel{Group: aKernel}, &protocol.Elapsed{From: aGroup},
			&protocol.Mirror{ID: aStream},
		},
		"takes 8 bytes":    {&protocol.Launch{Stream: aStream, Function: aKernel}, &protocol.Launch{Stream: aStream, Function: aKernel, Params: make([]byte, 24)}},
		"that hash":        {&protocol.Load{ID: unusedID}},
		"no member 1":      {strayMember},
		"no pass makes":    {strayType},
		"past the buffers": {copyWithin(whole, roomBytes-7, 8), copyWithin(whole, 1<<60, 1<<60), strayMove},
	}
}

func TestEveryHandleAndRangeIsChecked(t *testing.T) {
	for mention, calls := range badCalls(0) {
		for i := range calls {
			v := connectRaw(t)
			call := badCalls(v.room)[mention][i]
			v.conn.Add(0, call, nil)
			v.conn.Send(2, &protocol.Fence{Stream: aStream}, nil)
			if a := (<-v.answers).Message.(*protocol.Answer); !strings.Contains(a.Error.Text, mention) || a.Fatal {
				t.Errorf("%#v: got %+v, want a mention of %q", call, a, mention)
			}
			v.leave()
		}
	}
}

func TestEventsAreLimited(t *testing.T) {
	v := connectRaw(t)
	defer v.leave()
	for i := range protocol.ID(protocol.MaxEvents - 1) {
		v.conn.Add(0, &protocol.NewEvent{ID: unusedID + 1 + i}, nil)
	}
	v.conn.Add(2, &protocol.NewEvent{ID: unusedID}, nil)
	v.conn.Add(0, &protocol.Destroy{ID: anEvent}, nil)
	v.conn.Send(3, &protocol.NewEvent{ID: unusedID}, nil)
	for i, want := range []string{"a process can have 65536 events on a GPU server", ""} {
		if f := <-v.answers; f.Tag != uint64(2+i) || f.Message.(*protocol.Answer).Error.Text != want {
			t.Fatalf("tag %d: got %+v, want %q", f.Tag, f.Message, want)
		}
	}
}

// rebase moves the low addresses in a message to the rawClient's memory, whose place a fuzzer could not guess.
func rebase(v reflect.Value, by driver.Ptr) {
	switch v.Kind() {
	case reflect.Uintptr:
		if v.Uint() < 4*roomBytes {
			v.SetUint(v.Uint() + uint64(by))
		}
	case reflect.Struct:
		for i := range v.NumField() {
			rebase(v.Field(i), by)
		}
	case reflect.Slice:
		for i := range v.Len() {
			rebase(v.Index(i), by)
		}
	}
}

// FuzzCalls sends a series of messages, each after its length in one byte. None may harm the GPU, or stay on it.
func FuzzCalls(f *testing.F) {
	add := func(calls ...protocol.Message) {
		var data []byte
		for _, m := range calls {
			b := protocol.Append(nil, 0, m)
			data = append(append(data, byte(len(b))), b...)
		}
		f.Add(data)
	}
	for _, calls := range badCalls(1) {
		add(calls...)
	}
	line, whole := driver.Line(0, 8), protocol.Range{Bytes: roomBytes}
	first, second := copyWithin(whole, 8, 8), copyWithin(whole, 8, 8)
	first.Parts[0].Members, second.Parts[0].Members, second.Parts[0].Member, second.Stream = 2, 2, 1, otherStream
	work := []protocol.Message{
		&protocol.Upload{Stream: aStream, Dst: line}, &protocol.Fill{Stream: aStream, Dst: line}, first, &protocol.Record{Stream: aStream, Event: anEvent},
		second, &protocol.Wait{Stream: otherStream, Event: anEvent}, &protocol.Download{Stream: otherStream, Src: line},
		&protocol.Launch{Stream: aStream, Function: aKernel, Params: make([]byte, 8)}, &protocol.Copy{Stream: aStream, Dst: line, Src: 8, SrcPitch: 8},
	}
	add(work...)
	for at := range 3 {
		patch := &protocol.Patch{Runs: []protocol.Run{{Mirror: unusedID, At: at, Words: make([]byte, 8), Changed: []uint8{0xff}}}}
		add(&protocol.Reserve{ID: unusedID, Addr: 3, Bytes: 9}, &protocol.Mirror{ID: unusedID}, patch, &protocol.Destroy{ID: unusedID}, patch)
	}
	for _, end := range []protocol.Message{&protocol.Free{}, &protocol.Destroy{ID: aModule}, &protocol.Destroy{ID: aGroup}, &protocol.Destroy{ID: otherStream}} {
		add(append(append([]protocol.Message{&protocol.Fence{Stream: aStream, Hold: true}}, work...), end, &protocol.Release{Stream: aStream})...)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		v := connectRaw(t)
		for len(data) > 0 {
			end := min(1+int(data[0]), len(data))
			if _, m, err := protocol.Parse(data[1:end]); err == nil {
				rebase(reflect.ValueOf(m).Elem(), v.room)
				var payload []byte
				if upload, ok := m.(*protocol.Upload); ok {
					payload = make([]byte, min(upload.Dst.Width, roomBytes))
				}
				v.conn.Add(0, m, payload)
			}
			data = data[end:]
		}
		const last = 99
		v.conn.Send(last, &protocol.Memory{}, nil)
		for f := range v.answers {
			if f.Tag == last {
				break
			}
		}
		v.leave()
	})
}
