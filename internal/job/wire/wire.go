// Package wire encodes control messages, and carries them over a connection as frames.
package wire

import (
	"encoding/binary"
	"errors"
)

// ErrMalformed says that a message is cut short, too long, or has a field past its limit.
var ErrMalformed = errors.New("malformed message")

// A Message is built by appending fields to it.
type Message []byte

// Uint64 appends v.
func (m Message) Uint64(v uint64) Message { return binary.AppendUvarint(m, v) }

// Int appends v, which must not be negative.
func (m Message) Int(v int) Message { return m.Uint64(uint64(v)) }

// Bool appends v.
func (m Message) Bool(v bool) Message {
	if v {
		return m.Int(1)
	}
	return m.Int(0)
}

// Bytes appends b and its length.
func (m Message) Bytes(b []byte) Message { return append(m.Int(len(b)), b...) }

// Text appends s, cut to limit bytes, and its length.
func (m Message) Text(s string, limit int) Message {
	s = s[:min(len(s), limit)]
	return append(m.Int(len(s)), s...)
}

// A Reader takes a message apart. After the first bad field all fields read as zero, so that a
// parser needs to check only once, with End.
type Reader struct {
	rest []byte
	bad  bool
}

// NewReader reads msg. What Bytes returns points into it.
func NewReader(msg []byte) *Reader { return &Reader{rest: msg} }

// Fail marks the message as malformed.
func (r *Reader) Fail() { r.rest, r.bad = nil, true }

// Uint64 reads a number.
func (r *Reader) Uint64() uint64 {
	v, n := binary.Uvarint(r.rest)
	if n <= 0 {
		r.Fail()
		return 0
	}
	r.rest = r.rest[n:]
	return v
}

// Int reads a number of at most limit.
func (r *Reader) Int(limit int) int {
	v := r.Uint64()
	if limit < 0 || v > uint64(limit) {
		r.Fail()
		return 0
	}
	return int(v)
}

// Bool reads a truth value.
func (r *Reader) Bool() bool { return r.Int(1) == 1 }

// Count reads the length of a list: at most limit, and no more than the bytes that remain.
func (r *Reader) Count(limit int) int {
	n := r.Int(limit)
	if n > len(r.rest) {
		r.Fail()
		return 0
	}
	return n
}

// Bytes reads at most limit bytes.
func (r *Reader) Bytes(limit int) []byte {
	n := r.Count(limit)
	if n == 0 {
		return nil
	}
	b := r.rest[:n:n]
	r.rest = r.rest[n:]
	return b
}

// Text reads a string of at most limit bytes.
func (r *Reader) Text(limit int) string { return string(r.Bytes(limit)) }

// Err reports whether a field so far was bad.
func (r *Reader) Err() error {
	if r.bad {
		return ErrMalformed
	}
	return nil
}

// End is like Err, and also requires that nothing remains.
func (r *Reader) End() error {
	if len(r.rest) > 0 {
		r.Fail()
	}
	return r.Err()
}
