package job

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"testing"
	"time"

	"github.com/tutti/tutti/internal/fault"
	"github.com/tutti/tutti/internal/job/consensus"
	"github.com/tutti/tutti/internal/job/handshake"
	"github.com/tutti/tutti/internal/job/wire"
)

var sampleEntry = entry{Member{5, "b07", 4411, 1, []byte("data"), true}, 1, []netip.AddrPort{netip.MustParseAddrPort("[fd00::1]:9")}}

// checkRoundTrip requires that what parse accepts reads the same after it has been encoded again.
func checkRoundTrip[T interface{ encode() []byte }](t *testing.T, msg []byte, parse func([]byte) (T, error)) {
	if value, err := parse(msg); err == nil {
		if again, err := parse(value.encode()); err != nil || !reflect.DeepEqual(again, value) {
			t.Errorf("%q reads as %+v, and then as %+v, %v", msg, value, again, err)
		}
	}
}

func FuzzJoinMessages(f *testing.F) {
	f.Add(hello{wireVersion, 3, 4, forData, session{1}}.encode())
	f.Add(table{time.Second, []entry{sampleEntry, sampleEntry}}.encode())
	f.Add(registration{sampleEntry, 0, false, []string{"2", "tcp"}}.encode())
	f.Add(encodeFailure(sampleEntry.lost(1, ErrExited)))
	f.Add(encodeFailure(fault.Mismatch("the size", 0, "1", 1, "2")))
	f.Add([]byte{msgTable, 0, 0xff, 0xff, 0xff, 0xff, 0x0f})
	f.Fuzz(func(t *testing.T, msg []byte) {
		if len(msg) == 0 {
			return // no frame is empty
		}
		checkRoundTrip(t, msg, parseHello)
		checkRoundTrip(t, msg, func(b []byte) (table, error) { return parseTable(b, 2) })
		checkRoundTrip(t, msg, func(b []byte) (registration, error) { return parseRegistration(b, 2) })
		if failure := parseFailure(msg); parseFailure(encodeFailure(failure)).Error() != failure.Error() {
			t.Errorf("%q changes when it is passed on", failure)
		}
	})
}

func TestFailuresKeepTheirKind(t *testing.T) {
	for _, kind := range []error{context.DeadlineExceeded, ErrExited} {
		sent := fmt.Errorf("gave up: %w", kind)
		if kind == ErrExited {
			sent = sampleEntry.lost(1, kind)
		}
		if got := parseFailure(encodeFailure(sent)); !errors.Is(got, kind) || got.Error() != sent.Error() {
			t.Errorf("%q arrives as %#v", sent, got)
		}
	}
}

// FuzzControlMessages gives a message to rank 0 of 4, which is in an agreement and has no sockets.
func FuzzControlMessages(f *testing.F) {
	f.Add([]byte(wire.Message{msgBroadcast}.Int(2).Int(1).Bytes([]byte("x"))))
	f.Add([]byte(wire.Message{msgDepartures}.Int(2).Int(3).Int(int(lost)).Text("x", 1).Int(0).Int(int(left)).Int(0)))
	f.Add([]byte(wire.Message{msgDepartures}.Int(1).Int(4).Int(0).Int(0)))
	f.Add([]byte(wire.Message{msgAgree}.Int(1).Int(int(consensus.Decided)).Int(1).Bytes([]byte{0xff, 0xff})))
	f.Add([]byte(wire.Message{msgStatusQuery}.Int(0).Int(5)))
	f.Add([]byte(wire.Message{msgStatusReply}.Int(0).Int(0).Int(3).Bytes([]byte("{}"))))
	f.Add([]byte{msgDirect})
	key, _ := handshake.NewKey("secret", "fuzz", false)
	f.Fuzz(func(t *testing.T, msg []byte) {
		if len(msg) == 0 {
			return
		}
		cfg := testConfig()
		cfg.Size = 4
		j := newJob(cfg)
		j.key, j.entries, j.closed = key, make([]entry, 4), true // closed, it starts no goroutine
		defer j.stop()
		j.mu.Lock()
		defer j.mu.Unlock()
		j.begin(j.agreement(1), upTo(4), 0)
		if err := j.receive(j.peer(1), msg); err != nil && (len(j.departures) > 0 || len(j.events) > 0) {
			t.Errorf("%q was refused, but had an effect", msg)
		}
		if slices.ContainsFunc(j.departures, func(n departure) bool { return n.rank >= 4 }) {
			t.Errorf("%q brought news of a rank that is not in the job", msg)
		}
	})
}

func TestSequence(t *testing.T) {
	s := sequence{ahead: map[uint64]bool{}}
	var fresh []uint64
	for _, n := range []uint64{0, 1, 3, 1, 3, 4, 2, 4, 5} {
		if s.add(n) {
			fresh = append(fresh, n)
		}
	}
	if !slices.Equal(fresh, []uint64{1, 3, 4, 2, 5}) || len(s.ahead) > 0 {
		t.Errorf("new were %v, and %v are kept", fresh, s.ahead)
	}
}
