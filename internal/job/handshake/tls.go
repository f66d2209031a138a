package handshake

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"

	"github.com/tutti/tutti/internal/job/wire"
)

// A publicKey is all zeros for an end that does not encrypt.
type publicKey [ed25519.PublicKeySize]byte

// An identity is a key pair that lives only in this process. The handshake vouches for its public
// half, so its certificate needs no authority, name or date.
type identity struct {
	public      publicKey
	certificate tls.Certificate
}

func newIdentity() (*identity, error) {
	public, private, err := ed25519.GenerateKey(rand.Reader)
	if err != nil {
		return nil, fmt.Errorf("making a TLS key: %w", err)
	}
	var template x509.Certificate
	der, err := x509.CreateCertificate(rand.Reader, &template, &template, public, private)
	if err != nil {
		return nil, fmt.Errorf("making a TLS certificate: %w", err)
	}
	return &identity{publicKey(public), tls.Certificate{Certificate: [][]byte{der}, PrivateKey: private}}, nil
}

func (id *identity) publicKey() publicKey {
	if id == nil {
		return publicKey{}
	}
	return id.public
}

// secure starts TLS with the holder of peer, if both ends want it and conn can leave the host.
func (id *identity) secure(conn net.Conn, peer publicKey, client bool) (net.Conn, error) {
	if (id == nil) != (peer == publicKey{}) {
		return nil, ErrEncryption
	}
	if _, local := conn.(*net.UnixConn); local || id == nil {
		return conn, nil
	}
	config := &tls.Config{
		MinVersion:                  tls.VersionTLS13,
		Certificates:                []tls.Certificate{id.certificate},
		ClientAuth:                  tls.RequireAnyClientCert,
		SessionTicketsDisabled:      true,
		DynamicRecordSizingDisabled: true,
		InsecureSkipVerify:          true, // the pinned key below takes the place of a chain
		VerifyConnection: func(state tls.ConnectionState) error {
			if key, ok := state.PeerCertificates[0].PublicKey.(ed25519.PublicKey); !ok || publicKey(key) != peer {
				return errors.New("the TLS key is not the one that the handshake vouched for")
			}
			return nil
		},
	}
	start := tls.Server
	if client {
		start = tls.Client
	}
	secure := start(&socket{conn}, config)
	if err := secure.Handshake(); err != nil {
		return nil, err
	}
	return secure, nil
}

// A socket is what NetConn of an encrypted connection returns.
type socket struct{ net.Conn }

func (s *socket) Write(p []byte) (int, error) { return wire.Write(s.Conn, p) }

// Swap puts conn beneath TLS, and returns what was there. The connection must not be in use.
func (s *socket) Swap(conn net.Conn) net.Conn {
	old := s.Conn
	s.Conn = conn
	return old
}
