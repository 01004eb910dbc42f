//! TLS 1.3 between processes that share a secret.
//!
//! rustls has no pre-shared keys. So every process derives the same Ed25519 key from the secret,
//! presents it as a raw public key (RFC 7250), and accepts only that key from the other end.

use std::io;
use std::num::NonZeroU32;
use std::sync::Arc;

use ring::pbkdf2;
use ring::rand::{SecureRandom, SystemRandom};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::ring::{cipher_suite, sign};
use rustls::crypto::{
    CryptoProvider, WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key,
};
use rustls::pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{
    CertificateError, ClientConfig, ClientConnection, Connection, DigitallySignedStruct,
    DistinguishedName, Error, ServerConfig, ServerConnection, SignatureScheme,
};
use serde::{Deserialize, Serialize};

/// What precedes an Ed25519 seed in PKCS #8; see RFC 8410, section 7.
const PKCS8_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
/// Anyone who connects sees the public key, and can test guesses of the secret against it. So many
/// rounds of PBKDF2 make each guess cost milliseconds.
const ROUNDS: NonZeroU32 = NonZeroU32::new(50_000).unwrap();

/// 256 bits that the ranks of a job share.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Secret([u8; 32]);

impl Secret {
    /// A new one from the system's generator.
    pub fn random() -> io::Result<Self> {
        let mut bytes = [0; 32];
        let filled = SystemRandom::new().fill(&mut bytes);
        filled.map(|()| Self(bytes)).map_err(|_| io::Error::other("the system has no randomness"))
    }

    /// From the user's text. An empty text gives a secret that everyone knows.
    pub fn from_text(text: &[u8]) -> Self {
        let rounds = if text.is_empty() { NonZeroU32::MIN } else { ROUNDS };
        Self::derive(rounds, b"bluefog rendezvous", text)
    }

    /// One that only those can know who know both.
    pub fn combined_with(&self, other: &Self) -> Self {
        Self::derive(NonZeroU32::MIN, &other.0, &self.0)
    }

    /// 64 bits from which the secret cannot be told.
    pub fn fingerprint(&self) -> u64 {
        let Self(bytes) = Self::derive(NonZeroU32::MIN, b"fingerprint", &self.0);
        u64::from_le_bytes(*bytes.first_chunk().expect("it has 32 bytes"))
    }

    fn derive(rounds: NonZeroU32, salt: &[u8], input: &[u8]) -> Self {
        let mut bytes = [0; 32];
        pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, rounds, salt, input, &mut bytes);
        Self(bytes)
    }
}

/// The settings of both ends of a connection.
#[derive(Clone)]
pub struct Tls {
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
}

impl Tls {
    /// They connect only to those made from the same secret.
    pub fn new(secret: &Secret) -> Self {
        Self::configure(secret).expect("ring has TLS 1.3 and Ed25519")
    }

    fn configure(secret: &Secret) -> Result<Self, Error> {
        let cipher_suites = vec![cipher_suite::TLS13_AES_128_GCM_SHA256];
        #[allow(deprecated, reason = "for lacking post-quantum algorithms; ring builds in seconds")]
        let defaults = rustls::crypto::ring::default_provider();
        let provider = Arc::new(CryptoProvider { cipher_suites, ..defaults });
        let private = sign::any_eddsa_type(&[PKCS8_PREFIX, &secret.0].concat().into())?;
        let public = private.public_key().ok_or(Error::NoCertificatesPresented)?.into_owned();
        let key = Arc::new(CertifiedKey::new(vec![public.to_vec().into()], private));
        let algorithms = provider.signature_verification_algorithms;
        let verifier = Arc::new(SameKey { public, algorithms });

        let mut client = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(verifier.clone())
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(
                key.clone(),
            )));
        (client.resumption, client.enable_sni) = (Resumption::disabled(), false);
        let mut server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(key)));
        server.send_tls13_tickets = 0;
        Ok(Self { client: client.into(), server: server.into() })
    }

    pub(crate) fn client(&self) -> io::Result<Connection> {
        let name = ServerName::try_from("bluefog").expect("it is a valid name");
        ClientConnection::new(self.client.clone(), name).map(Into::into).map_err(io::Error::other)
    }

    pub(crate) fn server(&self) -> io::Result<Connection> {
        ServerConnection::new(self.server.clone()).map(Into::into).map_err(io::Error::other)
    }
}

/// Accepts an end that signs with our own key.
#[derive(Debug)]
struct SameKey {
    public: SubjectPublicKeyInfoDer<'static>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl SameKey {
    fn check(&self, presented: &CertificateDer<'_>) -> Result<(), Error> {
        let is_ours = presented[..] == self.public[..];
        is_ours.then_some(()).ok_or(CertificateError::UnknownIssuer.into())
    }
}

/// The methods that rustls's two traits of verifiers have in common.
macro_rules! signature_checks {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(Error::General("TLS 1.2 is not offered".into()))
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            _: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls13_signature_with_raw_key(message, &self.public, signature, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for SameKey {
    signature_checks!();

    fn verify_server_cert(
        &self,
        presented: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(presented).map(|()| ServerCertVerified::assertion())
    }
}

impl ClientCertVerifier for SameKey {
    signature_checks!();

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        presented: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(presented).map(|()| ClientCertVerified::assertion())
    }
}
