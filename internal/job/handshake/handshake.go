// Package handshake lets the two ends of a connection prove to each other that they hold one token,
// without sending it, and can then encrypt the connection.
//
//	server: magic, label, nonce
//	client: magic, nonce, statement, proof
//	server: 0 (refused), or 1, statement, proof
//
// A statement holds the sender's TLS key, if any, and a short greeting. A proof is an HMAC of all
// that came before it, so it is bound to both nonces and to its sender's role. The client proves
// first: a stranger who merely connects gets nothing to test guesses against. The label is public,
// and tells apart jobs and services that meet on one port.
//
// This exchange never changes. Callers put their own version in the greeting, so that a peer of
// another version is told from a stranger.
package handshake

import (
	"bytes"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"

	"github.com/tutti/tutti/internal/job/wire"
)

// MaxGreeting is the length of the longest greeting.
const MaxGreeting = 1024

const (
	magic     = "\x00tutti\r\n"
	labelSize = 8
	nonceSize = 24

	refused, admitted = 0, 1
)

// Reasons why a handshake fails, besides those of the connection.
var (
	ErrStranger   = errors.New("the other end is not tutti")
	ErrOtherJob   = errors.New("the other end belongs to another job")
	ErrToken      = errors.New("the other end has a different token")
	ErrEncryption = errors.New("only one end has TUTTI_TLS=1")
)

// A Key is what both ends must share. Any number of goroutines may use it.
type Key struct {
	secret   []byte
	label    []byte
	identity *identity // nil without TLS
}

// NewKey makes the key of the job or service with the given name, which is no secret. With encrypt
// set, all but Unix sockets go on in TLS.
func NewKey(token, name string, encrypt bool) (*Key, error) {
	label := sha256.Sum256([]byte(name))
	k := &Key{secret: sum([]byte(token), label[:]), label: label[:labelSize]}
	var err error
	if encrypt {
		k.identity, err = newIdentity()
	}
	return k, err
}

// Derive returns 32 bytes that only holders of the key can work out from purpose.
func (k *Key) Derive(purpose string) []byte {
	return sum(k.secret, []byte("derive "+purpose))
}

func sum(key, text []byte) []byte {
	mac := hmac.New(sha256.New, key)
	mac.Write(text)
	return mac.Sum(nil)
}

// Client runs the dialling end, within conn's deadline, and reads nothing ahead. It returns the
// connection to go on with and the server's greeting; the greeting also with ErrEncryption.
func (k *Key) Client(conn net.Conn, greeting []byte) (net.Conn, []byte, error) {
	x := exchange{key: k, conn: conn}
	x.expect([]byte(magic), ErrStranger)
	x.expect(k.label, ErrOtherJob)
	x.read(nonceSize)
	x.write([]byte(magic), nonce())
	x.state(greeting)
	x.expect([]byte{admitted}, ErrToken)
	peerKey, answer := x.verify()
	if x.err != nil {
		return nil, nil, x.err
	}
	conn, err := k.identity.secure(conn, peerKey, true)
	return conn, answer, err
}

// Server runs the accepting end, like Client. It calls answer with the greeting of a client that has
// proved itself, and sends the result back.
func (k *Key) Server(conn net.Conn, answer func(greeting []byte) []byte) (net.Conn, error) {
	x := exchange{key: k, conn: conn}
	x.write([]byte(magic), k.label, nonce())
	x.flush()
	x.expect([]byte(magic), ErrStranger)
	x.read(nonceSize)
	peerKey, greeting := x.verify()
	if x.err == ErrToken {
		wire.Write(conn, []byte{refused})
	}
	if x.err != nil {
		return nil, x.err
	}
	x.write([]byte{admitted})
	x.state(answer(greeting))
	if x.err != nil {
		return nil, x.err
	}
	return k.identity.secure(conn, peerKey, false)
}

func nonce() []byte {
	b := make([]byte, nonceSize)
	rand.Read(b)
	return b
}

// An exchange is a handshake under way. After an error, its methods leave the connection alone.
type exchange struct {
	key        *Key
	conn       net.Conn
	transcript []byte // all bytes in both directions
	unsent     []byte
	err        error
}

func (x *exchange) write(parts ...[]byte) {
	b := slices.Concat(parts...)
	x.transcript = append(x.transcript, b...)
	x.unsent = append(x.unsent, b...)
}

func (x *exchange) flush() {
	if x.err == nil {
		_, x.err = wire.Write(x.conn, x.unsent)
	}
	x.unsent = nil
}

func (x *exchange) read(n int) []byte {
	b := make([]byte, n)
	if x.err == nil {
		_, x.err = io.ReadFull(x.conn, b)
	}
	x.transcript = append(x.transcript, b...)
	return b
}

func (x *exchange) expect(want []byte, otherwise error) {
	if got := x.read(len(want)); x.err == nil && !bytes.Equal(got, want) {
		x.err = otherwise
	}
}

// state sends this end's statement and proof.
func (x *exchange) state(greeting []byte) {
	if len(greeting) > MaxGreeting {
		x.err = fmt.Errorf("a greeting of %d bytes is over the limit of %d", len(greeting), MaxGreeting)
	}
	public := x.key.identity.publicKey()
	x.write(binary.BigEndian.AppendUint16(nil, uint16(len(greeting))), public[:], greeting)
	x.write(sum(x.key.secret, x.transcript))
	x.flush()
}

// verify reads the other end's statement and checks its proof.
func (x *exchange) verify() (peerKey publicKey, greeting []byte) {
	n := int(binary.BigEndian.Uint16(x.read(2)))
	if x.err == nil && n > MaxGreeting {
		x.err = ErrStranger
	}
	if x.err != nil {
		return peerKey, nil
	}
	b := x.read(len(peerKey) + n + sha256.Size)
	proved := x.transcript[:len(x.transcript)-sha256.Size]
	if x.err == nil && !hmac.Equal(b[len(peerKey)+n:], sum(x.key.secret, proved)) {
		x.err = ErrToken
	}
	return publicKey(b), b[len(peerKey):][:n]
}
