package rdma

import (
	"errors"
	"fmt"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/transport"
	"github.com/tutti/tutti/internal/transport/rdma/verbs"
)

// direct is the part of a link that lets the peer read memory with no copy. The receiver's card always does the moving.
// A window's Key is the card's, its Place an address, and its Bound a length.
type direct struct {
	loop    verbs.Path
	serial  uint64
	exports map[uint64]export
	retired []*verbs.Window // never bound again, since the peer may yet use their last key
	warn    func(error)
}

func (l *link) Expose(p []byte, write bool) transport.Window {
	d := &l.direct
	if write || len(p) == 0 {
		return transport.Window{}
	}
	e, err := l.card.export(p, d.loop)
	if err != nil {
		d.cannotRegister(p, err)
		return transport.Window{}
	}
	d.serial++
	d.exports[d.serial] = e
	return transport.Window{Serial: d.serial, Place: uint64(buffer.Address(p)), Bound: uint64(len(p)), Key: uint64(e.key)}
}

func (d *direct) cannotRegister(p []byte, err error) {
	if d.warn != nil {
		d.warn(fmt.Errorf("%d bytes cannot be registered: %w", len(p), err))
	}
}

func (l *link) Withdraw(w transport.Window, early bool) {
	d := &l.direct
	e, ok := d.exports[w.Serial]
	if !ok {
		return
	}
	delete(d.exports, w.Serial)
	switch window := l.card.revoke(e, early); {
	case window == nil:
	case early:
		d.retired = append(d.retired, window)
	default:
		l.card.recycle(window)
	}
	if early {
		l.control.tellWithdrawn(w.Serial)
	}
}

// Put is never called, since Expose gives no window for writing.
func (l *link) Put(transport.Window, int, []byte, bool) (int, error) {
	return 0, errors.New("the peer named memory that it cannot have exposed for writing")
}

func (l *link) closeDirect() (err error) {
	d := &l.direct
	for _, e := range d.exports {
		if w := l.card.revoke(e, true); w != nil {
			d.retired = append(d.retired, w)
		}
	}
	clear(d.exports)
	for _, w := range d.retired {
		err = errors.Join(err, w.Close())
	}
	return err
}
